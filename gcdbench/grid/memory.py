"""Rough estimates of the memory that a run needs, from the size of its model and its batch."""

from gcdbench.engine.stages.training import Training

_BYTES_A_VALUE = 4
_LIBRARIES_AND_HEADS = 1.8e9
_CUDA_CONTEXT_AND_HEADS = 0.6e9
_PREFIX_ROWS = 64
_WEIGHTS_A_BLOCK = 12
"""In multiples of the squared width."""
_ACTIVATIONS_A_BLOCK, _MORE_FOR_A_VARIANT = 20, 30
"""In multiples of the width, for each token."""


def main_bytes(training: Training, *, on_gpu: bool) -> int:
    """Returns the most main memory that the run's process takes, which decides how many run at once."""
    outputs = 8 * len(training.data.images) * training.backbone.architecture.width
    values = _weights(training) + outputs + (0 if on_gpu else _activations(training))
    return int(_LIBRARIES_AND_HEADS + _BYTES_A_VALUE * values)


def step_bytes(training: Training) -> int:
    """Returns the GPU memory that a training step takes, without any token bank."""
    return int(_CUDA_CONTEXT_AND_HEADS + _BYTES_A_VALUE * (_weights(training) + _activations(training)))


def _weights(training: Training) -> int:
    architecture = training.backbone.architecture
    copies = 3  # the model, and either the file that it was loaded from or the optimiser's state
    return copies * architecture.depth * _WEIGHTS_A_BLOCK * architecture.width**2


def _activations(training: Training) -> float:
    spec, backbone, method = training.spec, training.backbone, training.spec.component("method")
    rows = spec.training.batch_size * len(method.views) if spec.trains else _PREFIX_ROWS
    # The last block counts as a quarter of one, since it computes the class token alone.
    depth = backbone.architecture.depth
    whole_blocks = depth if "pixels" in method.reads else depth - backbone.cut - 0.75
    replaced = max(0, getattr(spec.ffn, "blocks", 0) - 0.75)
    per_token = rows * (whole_blocks * _ACTIVATIONS_A_BLOCK + replaced * _MORE_FOR_A_VARIANT)
    return max(per_token, _PREFIX_ROWS * _ACTIVATIONS_A_BLOCK) * backbone.tokens * backbone.architecture.width
