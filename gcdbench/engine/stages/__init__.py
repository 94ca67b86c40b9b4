"""The stages of one run, from training to the score."""
