"""Ways to estimate the number of classes, from the labelled training images alone."""
