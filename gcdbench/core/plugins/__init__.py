"""Loads plugins, and hashes their code so that an edit repeats their runs."""
