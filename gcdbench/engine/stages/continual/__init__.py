"""The stages of a continual run: a training for each set of images, and their scores on the test images."""
