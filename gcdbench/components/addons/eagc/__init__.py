"""EAGC. `addon.py` changes the gradients, and `reference.py` trains the model that guides it."""

from gcdbench.components.addons.eagc.addon import EAGC

__all__ = ["EAGC"]
