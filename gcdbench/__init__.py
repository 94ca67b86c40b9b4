"""A benchmark harness for Generalized Category Discovery.

The names here are the public interface. Those in submodules may change in any release.
"""

from gcdbench.api import ComponentInfo, Outcome, leaderboard, list_components, plan, run, run_grid
from gcdbench.errors import InputError
from gcdbench.plans import Plan
from gcdbench.records import RunRecord
from gcdbench.spec import RunSpec

__all__ = [
    "ComponentInfo",
    "InputError",
    "Outcome",
    "Plan",
    "RunRecord",
    "RunSpec",
    "leaderboard",
    "list_components",
    "plan",
    "run",
    "run_grid",
]
