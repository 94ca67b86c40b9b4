"""Runs a plan on Ray Tune. No other package imports Ray."""
