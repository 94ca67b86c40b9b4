"""Rough estimates of the memory that a run needs, from the size of its model and its batch.

`benchmarks/test_gpu.py` compares the estimate for a GPU with what a step takes.
"""

from collections.abc import Sequence

from gcdbench.engine import replay
from gcdbench.engine.stages.training import Training
from gcdbench.engine.train.size import stored_numbers
from gcdbench.engine.views.resized import expected_bytes
from gcdbench.engine.views.sources import LiveSource

_BYTES_A_VALUE = 4
_LIBRARIES_AND_HEADS = 1.8e9
_CUDA_CONTEXT_AND_HEADS = 1.6e9
_PREFIX_ROWS = 64
_STEP_MARGIN = 1.5
_COPIES_OF_A_WEIGHT = 3
"""The model's, and either the file that it was loaded from or its gradient and the optimiser's state."""
_COPIES_OF_A_BATCH = 2
_WEIGHTS_A_BLOCK = 12
"""In multiples of the squared width."""
_ACTIVATIONS_A_BLOCK, _MORE_FOR_A_VARIANT = 20, 30
"""In multiples of the width, for each token."""
_ON_A_GPU_IN_BF16, _MORE_FOR_A_VARIANT_ON_A_GPU = 14, 15
"""The same on a GPU, counted in float32 values."""
_SHARE_OF_A_FROZEN_BLOCK = 0.6
"""A block that only passes a gradient on to the pixels does not keep the inputs of its linear layers."""
_SAVED_IN_THE_LAST_BLOCK = 0.75
"""The last block counts as a quarter of one, since it computes the class token alone."""


def main_bytes(group: Sequence[Training], *, on_gpu: bool) -> int:
    """Returns the most main memory that a process takes to train some runs together, without their images."""
    largest = max(_main_bytes(each, on_gpu=on_gpu) for each in group)
    return largest + (0 if on_gpu else _waiting_bytes(group))


def reserved_bytes(group: Sequence[Training]) -> int:
    """Returns the GPU memory that banks and resized images must leave free for a group."""
    # Members step one at a time, but a replayed step keeps its activations to itself.
    graphs = sum(_gpu_activations(each, _trained_blocks(each)) for each in group) if replay.is_on() else 0
    return int(_STEP_MARGIN * max(map(step_bytes, group)) + _waiting_bytes(group) + _BYTES_A_VALUE * graphs)


def resized_bytes(training: Training) -> int:
    """Forecasts the size of the resized images from which a run's live views are cut."""
    if (
        isinstance(source := training.source, LiveSource)
        and source.pixels.crop_fraction
        and training.spec.trains
    ):
        return expected_bytes(len(source.pixels.images), source.pixels.size, source.pixels.crop_fraction)
    return 0


def _main_bytes(training: Training, *, on_gpu: bool) -> int:
    outputs = 8 * len(training.data.images) * training.backbone.architecture.width
    blocks = training.backbone.architecture.depth if _reads_pixels(training) else _trained_blocks(training)
    activations = 0 if on_gpu else _activations(training, blocks, _ACTIVATIONS_A_BLOCK, _MORE_FOR_A_VARIANT)
    return int(_LIBRARIES_AND_HEADS + _BYTES_A_VALUE * (_weights(training) + outputs + activations))


def _waiting_bytes(group: Sequence[Training]) -> int:
    """What the further members of a group hold between their turns: a model, its optimiser and a batch."""

    def values(training: Training) -> float:
        trained, outputs = stored_numbers(training.spec, training.backbone, training.data)
        batch = _activations(training, 1, _COPIES_OF_A_BATCH, 0)
        return _weights(training) / _COPIES_OF_A_WEIGHT + _COPIES_OF_A_WEIGHT * trained + outputs + batch

    return int(_BYTES_A_VALUE * sum(sorted(map(values, group))[1:])) if len(group) > 1 else 0


def step_bytes(training: Training) -> int:
    """Returns the GPU memory that a training step takes, without any token bank."""
    settings = training.spec.training
    blocks = _trained_blocks(training)
    if _reads_pixels(training):
        blocks += _SHARE_OF_A_FROZEN_BLOCK * training.backbone.cut
    if settings.views == "live":
        blocks = max(blocks, 1)  # a GPU takes the whole batch through each frozen block at once
    activations = _gpu_activations(training, blocks)
    return int(_CUDA_CONTEXT_AND_HEADS + _BYTES_A_VALUE * (_weights(training) + activations))


def _gpu_activations(training: Training, blocks: float) -> float:
    a_block = _ON_A_GPU_IN_BF16 if training.spec.training.precision == "bf16" else _ACTIVATIONS_A_BLOCK
    return _activations(training, blocks, a_block, _MORE_FOR_A_VARIANT_ON_A_GPU)


def _weights(training: Training) -> int:
    architecture = training.backbone.architecture
    return _COPIES_OF_A_WEIGHT * architecture.depth * _WEIGHTS_A_BLOCK * architecture.width**2


def _trained_blocks(training: Training) -> float:
    return training.backbone.architecture.depth - training.backbone.cut - _SAVED_IN_THE_LAST_BLOCK


def _reads_pixels(training: Training) -> bool:
    return "pixels" in training.spec.component("method").reads


def _activations(training: Training, blocks: float, a_block: int, more_for_a_variant: int) -> float:
    spec, backbone = training.spec, training.backbone
    rows = spec.training.batch_size * len(spec.component("method").views) if spec.trains else _PREFIX_ROWS
    replaced = max(0, getattr(spec.ffn, "blocks", 0) - _SAVED_IN_THE_LAST_BLOCK)
    per_token = rows * (blocks * a_block + replaced * more_for_a_variant)
    return max(per_token, _PREFIX_ROWS * a_block) * backbone.tokens * backbone.architecture.width
