"""HypCD: GCD, SimGCD and SelEx in hyperbolic space. `ball.py` has the geometry that the three share."""

from gcdbench.methods.hypcd.gcd import HypGCD
from gcdbench.methods.hypcd.selex import HypSelEx
from gcdbench.methods.hypcd.simgcd import HypSimGCD

__all__ = ["HypGCD", "HypSelEx", "HypSimGCD"]
