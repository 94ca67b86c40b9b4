"""Forecasts how much a training stores, without building its model."""

from gcdbench.components.backbones.base import Backbone
from gcdbench.config.spec import RunSpec
from gcdbench.data.split import Visible

_ATTENTION_WEIGHTS, _FFN_WEIGHTS = 4, 8
"""The sizes of a block's two parts, in multiples of the squared width."""


def stored_numbers(spec: RunSpec, backbone: Backbone, data: Visible) -> tuple[int, int]:
    """Estimates the number of stored weights, and of stored output values.

    The sizes of the heads are read from the parameters that the built-in methods share, and that most
    plugins inherit. A plugin's own modules are not counted.
    """
    width, method, ffn = backbone.architecture.width, spec.method.model_dump(), spec.ffn.model_dump()
    blocks, classes = backbone.architecture.depth - backbone.cut, data.num_classes or 2 * data.num_known
    units = ffn.get("K", 0) + ffn.get("M", 0)
    added_ffns = {"copy": units - 1, "beside": units * ffn.get("beside_width", 0)}.get(ffn.get("init", ""), 0)
    network = (
        blocks * (_ATTENTION_WEIGHTS + _FFN_WEIGHTS) + ffn.get("blocks", 0) * added_ffns * _FFN_WEIGHTS
    ) * width**2
    hidden, projection, wide = (method.get(f"{name}_width", 0) for name in ("hidden", "projection", "output"))
    heads = hidden * (width + hidden + projection) + projection * wide + classes * width
    row_sizes = {"logits": classes, "projections": projection or width}
    outputs = sum(row_sizes.get(name, width) for name in spec.component("method").outputs)
    return int(network + heads), outputs * len(data.images)
