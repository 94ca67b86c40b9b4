"""Measures `discover`'s choice of balancing on a long-tailed draw of a dataset.

Usage: python benchmarks/discover_long_tail.py OUT DATASET [KEY=VALUE]...
such as: out cub root=data/cub max_classes=50 known_classes=25 imbalance=10

Runs the settings that `discover` takes on a CPU, at 112 pixels and with the true class count: with and
without balancing, and untrained with plain k-means. All runs share one token bank.
"""

import sys

import gcdbench
from gcdbench.config.reading import parse_override
from gcdbench.config.recipes import component_spec
from gcdbench.core import registry
from gcdbench.data.split import Split, load_split
from gcdbench.discovery.defaults import Machine, config_for, looks_balanced

SEEDS = (0, 1, 2)
MACHINE = Machine(cpus=1, gpu=False, bf16=False, disk=10**12)
# After no epoch the features are the pretrained ones, and they come from the bank.
VARIANTS = {
    "frozen k-means": (True, ["training.epochs=0", "evaluator=kmeans"]),
    "balanced": (True, []),
    "not balanced": (False, []),
}


def split_of(dataset: dict[str, object]) -> Split:
    return load_split(registry.build("dataset", component_spec("dataset", dataset)))


def main(out: str, name: str, *settings: str) -> None:
    dataset = dict(map(parse_override, settings)) | {"name": name}
    for imbalance in (1, 2, 3, 5, 10):
        draws = [split_of(dataset | {"imbalance": imbalance, "split_seed": seed}) for seed in range(10)]
        chosen = sum(looks_balanced(each.visible.labels) for each in draws)
        print(f"imbalance {imbalance}: the rule chooses balancing in {chosen} of 10 draws", flush=True)

    visible = split_of(dataset).visible
    print(f"{len(visible.images)} images; the rule chooses balance={looks_balanced(visible.labels)}")
    for title, (balance, overrides) in VARIANTS.items():
        config = config_for(dataset, len(visible.images), visible.num_classes, MACHINE, balance=balance)
        outcome = gcdbench.run(
            config | {"seeds": list(SEEDS)}, out, overrides=["backbone.image_size=112", *overrides]
        )
        for record in outcome.records:
            scores = ", ".join(f"{subset} {score:.2f}" for subset, score in record.scores or ())
            by_class = record.metrics["balanced_all"]
            print(f"{title}, seed {record.spec['seed']}: {scores}, by class {by_class:.2f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
