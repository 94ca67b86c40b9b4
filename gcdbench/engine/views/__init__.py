"""Turns images into the views that a training step reads."""
