"""A benchmark harness for Generalized Category Discovery.

The names here are the public interface. Those in submodules may change in any release.
"""

from gcdbench.api import (
    ComponentInfo,
    discover,
    leaderboard,
    list_cache,
    list_components,
    plan,
    predict,
    prepare_data,
    prune_cache,
    run,
    run_grid,
    status,
)
from gcdbench.caches import CacheEntry
from gcdbench.data.report import DataReport
from gcdbench.discovery.findings import Findings
from gcdbench.errors import InputError, TrainingError
from gcdbench.grid.ledger import Outcome
from gcdbench.plans import Plan
from gcdbench.records import RunRecord
from gcdbench.results.status import RunStatus
from gcdbench.spec import RunSpec

__all__ = [
    "CacheEntry",
    "ComponentInfo",
    "DataReport",
    "Findings",
    "InputError",
    "Outcome",
    "Plan",
    "RunRecord",
    "RunSpec",
    "RunStatus",
    "TrainingError",
    "discover",
    "leaderboard",
    "list_cache",
    "list_components",
    "plan",
    "predict",
    "prepare_data",
    "prune_cache",
    "run",
    "run_grid",
    "status",
]
