"""What evaluators and class-count estimators share: each reads one output of a method."""

from typing import ClassVar

from pydantic import Field

from gcdbench.core.registry import Component, ComponentSpec


class EmbeddingParams(ComponentSpec):
    """The settings of an evaluator or estimator that can cluster any of a method's outputs."""

    embedding: str = Field(
        "features",
        description="Name of the method's output to cluster: the backbone's features, or CMS's projections.",
    )


class Reader(Component):
    """A component that reads one of the outputs of a method's `predict`.

    Args:
        params: The component's validated settings.
    """

    Params: ClassVar[type[ComponentSpec]] = EmbeddingParams

    def __init__(self, params: ComponentSpec) -> None:
        self.params = params

    @property
    def output(self) -> str:
        """The name of the output that this component reads, such as `features` or `logits`."""
        return self.params.embedding if isinstance(self.params, EmbeddingParams) else "features"
