"""Reads the files of earlier releases into today's format. No other module knows what those releases did.

Format 1 had no checksum. Formats 1 and 2 left a setting out of a spec if it was added later, and out of an
identity as long as it had the earlier value. They kept a plugin's digest in the identity, and stored neither
titles nor which settings were given. A search did not store the hash of its settings.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

from gcdbench.core.settings import within

_Values = dict[str, Any]
RELEASE = "gcdbench"
"""The entry of an old record's `code` that stands for all of the package, whose digests were not stored."""
RETIRED_WARNINGS = {
    "duplicates": "some images are copies of others",
    "doubtful-class": "a class name looks like a marker for unlabelled images",
    "encoding": "the table's text encoding had to be guessed",
}
"""The warnings about a run's data that only old records have, with their meanings."""

_UNKNOWN = "unknown"
_LATER_SETTINGS: Sequence[tuple[str, str, _Values]] = (
    (
        "training",
        "lr",
        {
            "optimizer": "sgd",
            "lr_scaling": "none",
            "warmup_epochs": 0,
            "adapter_lr_scale": 1.0,
            "clip_grad_norm": None,
        },
    ),
    ("dataset", "split_seed", {"imbalance": 1.0}),
    *(
        ("dataset", f"name={name}", {"max_classes": None})
        for name in ("cars", "aircraft", "herbarium19", "cifar10", "cifar100", "imagenet100")
    ),
    *(
        (
            "dataset",
            f"name={name}",
            dict.fromkeys(("unlabelled", "path_column", "label_column", "truth_column", "encoding")),
        )
        for name in ("folder", "table")
    ),
    *(("dataset", f"name={name}", {"group_column": None}) for name in ("folder", "table")),
    ("dataset", "name=folder", {"layout": "auto"}),
    ("backbone", "antialias", {"weights_prefix": None}),
    ("backbone", "name=timm", {"quick_gelu": False}),
    ("method", "local_entropy_weight", {"dual_view_weight": 1.0}),
    ("method", "level_interval", {"coarse_restarts": 10}),
    ("ffn", "beside_width", {"unit_lr_scale": "ffn", "lr_reference_units": None}),
    ("ffn", "beside_width eta", {"gate_limit": None, "gate_lr_scale": "ffn", "schedule": "literal"}),
    ("ffn", "beside_width top_k", {"gate_limit": None, "gate_lr_scale": "ffn"}),
    ("ffn", "beside_width rank", {"r_per_unit": None}),
    ("selection", "over", {"search": None}),
)
"""A section, the keys or the name that mark it, and the values that its later settings used to have.

Keys also mark the plugins that extend a built-in.
"""
_KNOWN_CLASSES = {"cifar10": 5, "cifar100": 80, "imagenet100": 50}
"""Under a `max_classes` up to this, every class that was left was known."""
_TITLES = {
    "dataset cub": "CUB",
    "dataset cars": "Stanford Cars",
    "dataset aircraft": "FGVC-Aircraft",
    "dataset herbarium19": "Herbarium19",
    "dataset cifar10": "CIFAR-10",
    "dataset cifar100": "CIFAR-100",
    "dataset imagenet100": "ImageNet-100",
    "backbone dino-vitb16": "DINO ViT-B/16",
    "backbone dinov2-vits14": "DINOv2 ViT-S/14",
    "backbone dinov2-vitb14": "DINOv2 ViT-B/14",
    **{
        f"method {title.lower()}": title
        for title in (
            *("Frozen", "GCD", "SimGCD", "LegoGCD", "SPTNet", "SelEx", "CMS", "DebGCD", "ProtoGCD"),
            *("Hyp-GCD", "Hyp-SimGCD", "Hyp-SelEx"),
        )
    },
    **{f"addon {title.lower()}": title for title in ("EAGC", "BIA", "LoRA")},
    "ffn standard": "Standard",
    "ffn moe": "MoE",
    "ffn consensus": "ConGCD",
    **{f"ffn consensus-no-{part}": f"ConGCD w/o {part}" for part in ("dominant", "contextual", "scheduler")},
}
_NO_RECIPE_SET = (
    "dataset",
    "num_classes",
    "training.views",
    *(f"backbone.{key}" for key in ("name", "model", "weights", "image_size")),
)
_SET_BY_INIT = tuple(
    f"ffn.{name}"
    for name in (
        *("rank", "schedule", "gate_limit", "beside_width", "fit"),
        *("unit_lr_scale", "gate_lr_scale", "lr_reference_units"),
    )
)


def lacks_checksum(content: Mapping[str, Any]) -> bool:
    """Tells whether a file's format had no checksum."""
    return content["format"] == 1


def upgrade(content: _Values) -> _Values:
    """Turns the content of any JSON file of format 1 or 2 into today's. It may change its argument."""
    if "identity" in content:
        _upgrade_run(content)
    for row in content.get("rows", {}).values():  # of a plan
        _upgrade_run(row)
    if "trials" in content:  # of a search
        content["settings"] = _UNKNOWN
    if "mask_peak" in content:  # of primitives in the cache
        content["diagnostics"] = {"mask_peak": content["mask_peak"]}
    return content


def spec(stored: Mapping[str, Any]) -> _Values:
    """Completes a stored spec, so that no setting of it takes today's default. Today's specs are complete."""
    values = deepcopy(dict(stored))
    if "given" not in values:
        _upgrade_spec(values)
    return {"given": []} | values


def is_same_search(
    stored: Any, search: Any, plan: Callable[[Any], Any], runs: Iterable[tuple[str, Any]]
) -> bool:
    """Tells whether a stored search has today's settings.

    An old one is recognised by its winner, whose identity holds the whole protocol.

    Args:
        stored: The `SearchRecord`.
        search: Today's `StoredSearch`, with the path of that record.
        plan: Gives the `Plan` of some specs.
        runs: The `settings_key` and the record of each run in the output folder.
    """
    if stored.settings != _UNKNOWN:
        return bool(stored.settings == search.settings)
    space, values = search.row.space, (pair for each in stored.trials for pair in each.values.items())
    if stored.space != search.distributions or not all(space[path].holds(own) for path, own in values):
        return False
    winner = replace(search, samples=len(stored.trials)).winner()
    wanted = {run.settings for run in plan(winner).runs} if winner else set()
    return any(key in wanted and run.spec["selection"]["search_key"] == search.path.stem for key, run in runs)


def given_settings(rows: Sequence[Mapping[str, Any]]) -> list[set[str]]:
    """Infers which settings were given, for the dotted identities of all the old rows of a table.

    Defaults followed from the components, so a setting that varies under the same components was given.
    The value of one that never varies can tell no two rows apart.
    """

    def source(row: Mapping[str, Any], key: str) -> tuple[Any, ...]:
        """What the default of a setting depended on."""
        section = key.partition(".")[0]
        owner = None if key == f"{section}.name" else row.get(f"{section}.name")
        if section in ("ffn", "addons") and key != "ffn.blocks":
            return key, owner, row.get("ffn.init") if within(key, _SET_BY_INIT) else None
        return key, owner, *(row.get(f"{kind}.name") for kind in ("dataset", "backbone", "method"))

    values = defaultdict(set)
    for row in rows:
        for key, value in row.items():
            values[source(row, key)].add(repr(value))
    varying = [
        {key for key in row if within(key, _NO_RECIPE_SET) or len(values[source(row, key)]) > 1}
        for row in rows
    ]
    # A parent follows its child's settings.
    return [own - {f"method.parent.{key}" for key in own} for own in varying]


def _upgrade_run(run: _Values) -> None:
    identity, stored = run["identity"], run.get("spec", {})
    run["code"] = {key: own.pop("code") for key, own in _components(identity) if "code" in own}
    run["code"][RELEASE] = "0.1.0"
    run.get("fingerprints", {}).pop("engine", None)
    if stored:
        _upgrade_spec(stored, run.get("extends", ()))
        if "doubtful-class" in run.get("warnings", ()) and stored["dataset"].get("unlabelled", ()) is None:
            stored["dataset"]["unlabelled"] = identity["dataset"]["unlabelled"] = []  # it was read as a class
    _add_later_settings(identity, stored)
    _drop_unused(identity)


def _upgrade_spec(values: _Values, extends: Sequence[str] = ()) -> None:
    _add_later_settings(values, {})
    if values.get("dataset", {}).get("name") in ("folder", "table"):
        values["dataset"].setdefault("numeric_labels", False)
    keys = [key for key, _ in _components(values)] + [f"method {name}" for name in extends]
    values["titles"] = {key: _TITLES[key] for key in keys if key in _TITLES}
    ffn = values.get("ffn", {})
    if ffn.get("init") == "beside" and (key := f"ffn {ffn['name']}") in _TITLES:
        values["remarks"] = {key: "beside the FFN" if ffn["name"] == "moe" else "not Eq. 10"}


def _add_later_settings(values: _Values, stored_spec: Mapping[str, Any]) -> None:
    """A setting that the run's spec has takes its value from there."""
    for section, mark, later in _LATER_SETTINGS:
        own, in_spec = values.get(section) or {}, stored_spec.get(section) or {}
        is_marked = own.keys() >= set(mark.split()) or mark == f"name={own.get('name')}"
        for name, old in later.items():
            # The identity of a run that does not train has none of its spec's training settings.
            if own and name not in own and (is_marked or (name in in_spec and section != "training")):
                own[name] = in_spec.get(name, old)
    dataset = values.get("dataset", {})
    if 0 < (dataset.get("max_classes") or 0) <= _KNOWN_CLASSES.get(dataset.get("name"), 0):
        dataset["known_classes"] = dataset["known_classes"] or dataset["max_classes"]
    if (ffn := values.get("ffn", {})).get("lr_reference_units", 0) is None:
        # Null meant that the rates hold for any number of units, and so for the run's own number.
        used = ffn.get("top_k") or ffn.get("K", 0) + ffn.get("M", 0)
        ffn["lr_reference_units"] = used if ffn["init"] == "beside" else 10
    if parent := _parent(values):
        _add_later_settings(parent, {})
        _drop_idle_rates(parent["training"], values)


def _drop_unused(identity: _Values) -> None:
    """Today's identities leave out the settings that have no effect on their run."""
    _drop_idle_rates(identity.get("training", {}), identity)
    if (ffn := identity.get("ffn", {})).get("init", "beside") != "beside" and "unit_lr_scale" in ffn:
        for name in ("beside_width", "lr_reference_units"):
            ffn.pop(name, None)


def _drop_idle_rates(training: _Values, run: Mapping[str, Any]) -> None:
    if run.get("ffn", {}).get("name") == "standard":
        training.pop("ffn_lr_scale", None)
    # Whether a plugin had adapters was not stored. If it had, the backbone or the user set their rate.
    addons = set(run.get("addons", ())) - {"eagc", "bia"}
    has_a_plugin = addons or f"method {run.get('method', {}).get('name')}" not in _TITLES
    if "lora" not in addons and not (has_a_plugin and training.get("adapter_lr_scale", 1) != 1):
        training.pop("adapter_lr_scale", None)


def _parent(values: Mapping[str, Any]) -> _Values | None:
    parent = values.get("method", {}).get("parent")
    return parent if isinstance(parent, dict) and "training" in parent else None


def _components(values: Mapping[str, Any]) -> Iterator[tuple[str, _Values]]:
    """Yields each component's settings, by `KIND NAME`."""
    for kind, own in [*values.items(), *(("addon", addon) for addon in values.get("addons", {}).values())]:
        if isinstance(own, dict) and isinstance(own.get("name"), str):
            yield f"{kind} {own['name']}", own
