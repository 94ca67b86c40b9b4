"""Reads datasets, draws their splits, and makes views of their images."""
