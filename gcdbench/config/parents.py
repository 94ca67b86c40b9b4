"""The settings of a method that starts from another's finished run."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, model_validator

from gcdbench.core.registry import ComponentSpec
from gcdbench.core.settings import Location, NotInKey, Settings, problem

INHERITED = ("dataset", "backbone", "ffn", "augmentation", "num_classes", "estimator", "seed")
"""The parts of a spec in which a parent and its child never differ."""


class Parent(Settings):
    """Whatever a config sets applies to the parent too, and the rest comes from the parent's own recipe."""

    method: dict[str, Any] = Field({}, description="method settings for the parent alone")
    training: dict[str, Any] = Field({}, description="training settings for the parent alone")
    run: Annotated[Location | None, NotInKey()] = Field(
        None, description="a finished run to start from, as DIR/runs/HASH; unset to train or reuse one"
    )


class ChildParams(ComponentSpec):
    shared_with_parent: ClassVar[tuple[str, ...]] = ()
    """The parameters that shape the inherited weights."""

    parent: Parent = Parent()

    @model_validator(mode="after")
    def _fit_the_parents_weights(self) -> Self:
        for name in self.shared_with_parent:
            own = getattr(self, name)
            if (parents := self.parent.method.get(name, own)) != own:
                raise problem(f"is {own}, but the parent's is {parents}. Make them equal.", name)
        return self
