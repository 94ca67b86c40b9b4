from . import cluster, congcd, extend, losses, metrics, testing
from .api.components import ComponentInfo, check, config_schema, list_components, list_settings, new_component
from .api.grids import make_specs, plan, run, run_grid, validation_score
from .api.images import discover, load_features, load_model, predict, prepare_data, prepare_weights
from .api.results import Report, leaderboard, list_cache, load_results, prune_cache, status, write_report
from .api.scoring import score
from .checks.contract import CheckResult
from .config.spec import RunSpec
from .core.errors import InputError, PluginWarning, TrainingError
from .core.plugins.loading import load_plugins
from .core.registry import register
from .data.report import DataReport
from .discovery.findings import Findings
from .discovery.trained import TrainedModel
from .grid.plan import Plan
from .grid.tracker import Outcome
from .results.status import RunStatus
from .store.cache import CacheEntry
from .store.records import RunRecord

__all__ = [
    "CacheEntry",
    "CheckResult",
    "ComponentInfo",
    "DataReport",
    "Findings",
    "InputError",
    "Outcome",
    "Plan",
    "PluginWarning",
    "Report",
    "RunRecord",
    "RunSpec",
    "RunStatus",
    "TrainedModel",
    "TrainingError",
    "check",
    "cluster",
    "config_schema",
    "congcd",
    "discover",
    "extend",
    "leaderboard",
    "list_cache",
    "list_components",
    "list_settings",
    "load_features",
    "load_model",
    "load_plugins",
    "load_results",
    "losses",
    "make_specs",
    "metrics",
    "new_component",
    "plan",
    "predict",
    "prepare_data",
    "prepare_weights",
    "prune_cache",
    "register",
    "run",
    "run_grid",
    "score",
    "status",
    "testing",
    "validation_score",
    "write_report",
]
