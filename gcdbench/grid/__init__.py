"""Runs a plan's tasks on Ray Tune."""
