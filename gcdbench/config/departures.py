"""Compares runs with their methods' published recipes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from gcdbench.config.recipes import RATE, overlay, run_of, unknown_in_papers, with_defaults
from gcdbench.config.spec import RunSpec
from gcdbench.core.papers import BENCHMARKS
from gcdbench.core.settings import flatten


def note_on_departures(runs: Iterable[tuple[Mapping[str, Any], RunSpec]]) -> list[str]:
    """Says in one line how the runs' defaults depart from the published recipes, or gives no line.

    Args:
        runs: Each run's given settings, nested, with its spec.
    """
    departing: defaultdict[str, dict[str, None]] = defaultdict(dict)
    seen, has_defaults = set(), False
    for given, spec in runs:
        # A sweep has thousands of runs, and only these parts of one decide its defaults.
        kind = (*(params.name for _, params in spec.components()), spec.backbone, spec.recipe, spec.given)
        if spec.trains and repr(kind) not in seen:
            seen.add(repr(kind))
            for departure in _departures(given, spec):
                departing[departure][" + ".join([spec.method.name, *spec.addons])] = None
                has_defaults |= spec.recipe == "default"
    if not departing:
        return []
    listed = "; ".join(f"{departure} ({', '.join(methods)})" for departure, methods in departing.items())
    fix = " `recipe: paper` gives the published settings where they are known." if has_defaults else ""
    return [f"The defaults depart from the published recipes: {listed}.{fix}"]


def _departures(given: Mapping[str, Any], spec: RunSpec) -> Iterator[str]:
    # Whatever the backbone, the papers have one learning rate for all weights.
    published = with_defaults(
        overlay({"training": {"backbone_lr_scale": 1.0}}, given) | {"recipe": "closest"}
    )
    if spec.recipe == "default" and run_of(published)[0] not in BENCHMARKS:
        return  # Nothing is published for this dataset.
    own = flatten(spec.identity())
    del own["training.precision"]  # It follows the device, whose line of the plan states it.
    for key, value in flatten(published).items():
        if key not in spec.given and own.get(key, value) != value:
            yield f"{key.removesuffix('.name')} is {own[key]}, not {value}"
    yield from unknown_in_papers(published, [*spec.given, RATE])
