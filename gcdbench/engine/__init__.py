"""One run: its stages, their caches, the training loop and scoring."""
