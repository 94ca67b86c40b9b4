"""Scales a spec's settings that are counted in epochs, for a run on the smaller validation problem.

Those are the numbers named `epochs`, `*_epochs` or `eval_every`, in any component, a parent or a plugin.
"""

from collections.abc import Callable, Mapping
from typing import Any

from gcdbench.config.spec import RunSpec

_Factor = Callable[[Mapping[str, Any]], float]
"""Gives the factor for a section of settings that has a `batch_size`, and so trains something."""


def with_scaled_epochs(spec: RunSpec, scale: float) -> RunSpec:
    """Multiplies every number of epochs by `scale`."""
    return RunSpec.parse(_scaled(spec.model_dump(), lambda section: scale, scale))


def with_steps_of(spec: RunSpec, whole: int, images: int) -> RunSpec:
    """Returns the spec that takes as many steps on `images` images as this one on `whole`, to an epoch."""

    def steps(section: Mapping[str, Any], count: int) -> int:
        return max(1, min(count, section.get("max_images") or count) // section["batch_size"])

    return RunSpec.parse(_scaled(spec.model_dump(), lambda own: steps(own, whole) / steps(own, images), 1))


def _scaled(settings: Mapping[str, Any], factor_of: _Factor, factor: float) -> dict[str, Any]:
    """A section without batches of its own, such as a method's, counts in the epochs of its run."""
    own = settings["training"] if isinstance(settings.get("training"), Mapping) else settings
    if type(own.get("batch_size")) is int:
        factor = factor_of(own)

    def scaled(name: str, value: Any) -> Any:
        if isinstance(value, Mapping):
            return _scaled(value, factor_of, factor)
        if name not in ("epochs", "eval_every") and not name.endswith("_epochs"):
            return value
        if isinstance(value, list | tuple):
            return type(value)(scaled(name, each) for each in value)
        if type(value) is int and value > 0:
            return max(1, round(factor * value))
        return factor * value if type(value) is float else value

    return {name: scaled(str(name), value) for name, value in settings.items()}
