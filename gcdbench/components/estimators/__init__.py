"""Ways to estimate the number of classes from the training images, without any hidden label."""
