"""A benchmark harness for Generalized Category Discovery.

The names here are the public interface. Those in submodules may change in any release.
"""

from gcdbench.api import (
    ComponentInfo,
    Outcome,
    discover,
    leaderboard,
    list_components,
    plan,
    predict,
    prepare_data,
    run,
    run_grid,
)
from gcdbench.data.report import DataReport
from gcdbench.discovery.findings import Findings
from gcdbench.errors import InputError, TrainingError
from gcdbench.plans import Plan
from gcdbench.records import RunRecord
from gcdbench.spec import RunSpec

__all__ = [
    "ComponentInfo",
    "DataReport",
    "Findings",
    "InputError",
    "Outcome",
    "Plan",
    "RunRecord",
    "RunSpec",
    "TrainingError",
    "discover",
    "leaderboard",
    "list_components",
    "plan",
    "predict",
    "prepare_data",
    "run",
    "run_grid",
]
