"""Finds the work that an output folder is missing, and runs it in this process or on Ray Tune."""
