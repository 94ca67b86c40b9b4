from .api import (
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
from .caches import CacheEntry
from .data.report import DataReport
from .discovery.findings import Findings
from .errors import InputError, TrainingError
from .grid.ledger import Outcome
from .plans import Plan
from .records import RunRecord
from .results.status import RunStatus
from .spec import RunSpec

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
