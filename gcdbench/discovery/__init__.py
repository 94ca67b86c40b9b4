"""Finds the categories in a user's own images, and assigns new images to them."""
