"""What evaluators and class-count estimators share: each reads one output of a method."""

from typing import ClassVar

from pydantic import Field

from gcdbench.core.registry import Component, ComponentSpec


class EmbeddingParams(ComponentSpec):
    embedding: str = Field(
        "features", description="the output to read: the backbone's features, or CMS's projections"
    )


class Reader(Component):
    Params: ClassVar[type[ComponentSpec]] = EmbeddingParams

    def __init__(self, params: ComponentSpec) -> None:
        self.params = params

    @property
    def output(self) -> str:
        return self.params.embedding if isinstance(self.params, EmbeddingParams) else "features"
