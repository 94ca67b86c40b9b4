"""Chooses the settings of `discover` from the labelled images and the machine."""

import shutil
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gcdbench.core.files import cache_folder, existing_ancestor
from gcdbench.engine import hardware, host

_PATCH, _CPU_SIZES = 14, (224, 168, 112)
_CPU_TOKENS_A_CORE = 250_000
"""The number of tokens that one core passes through the frozen ViT-S in about four minutes, without bf16."""
_BF16_GAIN = 2.5
_LEAST_STEPS_AN_EPOCH, _PAPERS_BATCH, _PAPERS_RATE = 8, 128, 0.1
_LARGEST_EVEN_SPREAD = 0.25
"""A long tail whose largest class is about 2.3 times its smallest has this coefficient of variation."""


@dataclass(frozen=True)
class Machine:
    """The hardware that the settings are sized for."""

    cpus: int
    gpu: bool
    bf16: bool
    disk: int
    """The size of the cache's disk. Its free space would change between calls, and the settings with it."""

    @classmethod
    def this(cls) -> "Machine":
        disk = shutil.disk_usage(existing_ancestor(cache_folder())).total
        return cls(host.cpus(), hardware.gpus() > 0, host.best_precision() == "bf16", disk)


def looks_balanced(labels: NDArray[np.int64]) -> bool:
    """Judges from the labelled images whether the classes are of similar size. A label of -1 means none.

    It compares the coefficient of variation of the class sizes with a fixed limit, after taking out the
    variance that labelling a random sample of equal classes would cause.
    """
    sizes = np.bincount(labels[labels >= 0])
    return bool(sizes.var() - sizes.mean() <= (_LARGEST_EVEN_SPREAD * sizes.mean()) ** 2)


def config_for(
    dataset: dict[str, Any], images: int, classes: int | None, machine: Machine, *, balance: bool = True
) -> dict[str, Any]:
    """Returns the config of a run on `images` images. `balance` lets k-means even out the clusters' sizes.

    The method is SelEx, which has no classifier to learn from scratch, and so improves within a few epochs.
    """
    if machine.gpu:
        name, width, size, views, epochs = "dinov2-vitb14", 768, 224, 4, 30
    else:
        budget = _CPU_TOKENS_A_CORE * machine.cpus * (_BF16_GAIN if machine.bf16 else 1)
        fitting = (size for size in _CPU_SIZES if 3 * images * _tokens(size) <= budget)
        name, width, size, views, epochs = "dinov2-vits14", 384, next(fitting, _CPU_SIZES[-1]), 2, 10
    bank_bytes = 2 * (views + 1) * images * _tokens(size) * width
    batch = max(8, min(_PAPERS_BATCH, images // _LEAST_STEPS_AN_EPOCH))
    unbalanced = {} if balance else {"balance": False}
    return {
        "dataset": dataset,
        "backbone": {"name": name, "image_size": size, "trained_blocks": 1},
        "method": {"name": "selex", **unbalanced},
        "training": {
            "epochs": epochs,
            "views": views if bank_bytes < machine.disk / 10 else "live",
            "batch_size": batch,
            "lr": round(_PAPERS_RATE * batch / _PAPERS_BATCH, 5),
        },
        # Run to convergence, so that the nearest centre gives an image its own cluster again.
        "evaluator": {"name": "balanced-ss-kmeans", "iterations": 30, **unbalanced},
    } | (
        {"num_classes": "estimate", "estimator": "silhouette"}
        if classes is None
        else {"num_classes": classes}
    )


def _tokens(size: int) -> int:
    return 1 + (size // _PATCH) ** 2
