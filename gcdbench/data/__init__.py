"""Datasets into image lists, splits and views."""
