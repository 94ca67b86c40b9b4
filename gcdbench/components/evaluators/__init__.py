"""Ways to turn a trained model's outputs into clusters."""
