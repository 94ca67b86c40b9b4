"""The baseline that a method has to beat."""

from gcdbench.core.registry import register
from gcdbench.methods.base import Method


@register("method", "frozen")
class Frozen(Method):
    """A baseline that trains nothing: the evaluator clusters the pretrained backbone's features.

    With its default evaluator, this is the k-means baseline of Vaze et al., "Generalized Category
    Discovery", CVPR 2022.
    """

    title = "Frozen"
    citation = "the k-means baseline of Vaze et al., Generalized Category Discovery, CVPR 2022"
    trains = False
    uses_class_count = False
    protocols = frozenset({"static", "continual"})
