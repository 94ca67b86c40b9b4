"""SelEx. `method.py` has its loss, and `hierarchy.py` the pseudo-labels that the loss reads."""

from gcdbench.methods.selex.method import SelEx

__all__ = ["SelEx"]
