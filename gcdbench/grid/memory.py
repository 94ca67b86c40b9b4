"""Rough estimates of the memory that a run needs, from the size of its model and its batch.

`benchmarks/test_gpu.py` compares the estimate for a GPU with what a step takes.
"""

from gcdbench.engine.stages.training import Training

_BYTES_A_VALUE = 4
_LIBRARIES_AND_HEADS = 1.8e9
_CUDA_CONTEXT_AND_HEADS = 1.6e9
_PREFIX_ROWS = 64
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


def main_bytes(training: Training, *, on_gpu: bool) -> int:
    """Returns the most main memory that the run's process takes, which decides how many run at once."""
    outputs = 8 * len(training.data.images) * training.backbone.architecture.width
    blocks = training.backbone.architecture.depth if _reads_pixels(training) else _trained_blocks(training)
    activations = 0 if on_gpu else _activations(training, blocks, _ACTIVATIONS_A_BLOCK, _MORE_FOR_A_VARIANT)
    return int(_LIBRARIES_AND_HEADS + _BYTES_A_VALUE * (_weights(training) + outputs + activations))


def step_bytes(training: Training) -> int:
    """Returns the GPU memory that a training step takes, without any token bank."""
    settings = training.spec.training
    blocks = _trained_blocks(training)
    if _reads_pixels(training):
        blocks += _SHARE_OF_A_FROZEN_BLOCK * training.backbone.cut
    if settings.views == "live":
        blocks = max(blocks, 1)  # a GPU takes the whole batch through each frozen block at once
    a_block = _ON_A_GPU_IN_BF16 if settings.precision == "bf16" else _ACTIVATIONS_A_BLOCK
    activations = _activations(training, blocks, a_block, _MORE_FOR_A_VARIANT_ON_A_GPU)
    return int(_CUDA_CONTEXT_AND_HEADS + _BYTES_A_VALUE * (_weights(training) + activations))


def _weights(training: Training) -> int:
    architecture = training.backbone.architecture
    copies = 3  # the model, and either the file that it was loaded from or the optimiser's state
    return copies * architecture.depth * _WEIGHTS_A_BLOCK * architecture.width**2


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
