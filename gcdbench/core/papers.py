"""What a component's authors have published about their settings."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

FINE_GRAINED = ("cub", "cars", "aircraft")
GENERIC = ("cifar10", "cifar100", "imagenet100")
BENCHMARKS = (*FINE_GRAINED, "herbarium19", *GENERIC)
DINOV2_BASE = ("dinov2-vitb14", "dinov2-vitb14-reg")
ON_LEAKY_SELEX = "its authors built on the SelEx code that leaked labels"


class Paper(NamedTuple):
    """How the published recipe of a method or an add-on relates to its defaults, for one kind of run.

    Attributes:
        settings: The published settings that are not defaults, by section, such as
            `{"method": {"entropy_weight": 1}}`. They apply under `recipe: paper`.
        unknown: The dotted keys whose published values are unknown. `recipe: paper` refuses a run that
            does not give them.
        obstacle: Why no settings can give the published run, or empty if some can.
        covers_backbone: Whether the authors trained this very backbone on this dataset. Its blocks then
            train at their learning rate by default, and not at the backbone's gentler one.
    """

    settings: Mapping[str, Any] = {}
    unknown: Sequence[str] = ()
    obstacle: str = ""
    covers_backbone: bool = False
