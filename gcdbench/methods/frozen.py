"""The baseline that a method has to beat."""

from gcdbench.core.registry import register
from gcdbench.methods.base import Method


@register("method", "frozen")
class Frozen(Method):
    """No training: the pretrained class token goes to the evaluator."""

    citation = "the k-means baseline of Vaze et al., Generalized Category Discovery, CVPR 2022"
    trains = False
    uses_class_count = False
