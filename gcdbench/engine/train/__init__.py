"""The model, its optimisers and the training loop."""
