"""Roughly the most main memory that a run's process takes. It decides how many run at once."""

from gcdbench.components.ffn.base import FFNParams
from gcdbench.engine.stages.training import Training

_LIBRARIES_AND_HEADS = 1.8e9
_PREFIX_ROWS = 64
_WEIGHTS_A_BLOCK = 12
"""In squared widths."""
_ACTIVATIONS_A_BLOCK, _MORE_FOR_A_VARIANT = 20, 30
"""In widths, for each token."""


def peak_bytes(training: Training, *, on_gpu: bool) -> int:
    spec, backbone = training.spec, training.backbone
    width, depth, method = backbone.architecture.width, backbone.architecture.depth, spec.component("method")
    rows = spec.training.batch_size * len(method.views) if spec.trains else _PREFIX_ROWS
    # The last block keeps next to nothing, as it computes the class token alone.
    whole_blocks = depth if "pixels" in method.reads else depth - backbone.cut - 0.75
    replaced = spec.ffn.blocks - 0.75 if isinstance(spec.ffn, FFNParams) else 0
    per_token = rows * (whole_blocks * _ACTIVATIONS_A_BLOCK + replaced * _MORE_FOR_A_VARIANT)
    activations = max(per_token, _PREFIX_ROWS * _ACTIVATIONS_A_BLOCK) * backbone.tokens * width
    weights = 3 * depth * _WEIGHTS_A_BLOCK * width**2  # the file, the model and what trains
    outputs = 8 * len(training.data.images) * width
    return int(_LIBRARIES_AND_HEADS + 4 * (weights + outputs + (0 if on_gpu else activations)))
