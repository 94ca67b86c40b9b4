"""The settings of a method that starts from another's finished run."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, model_validator

from gcdbench.core.registry import ComponentSpec
from gcdbench.core.settings import Location, NotInKey, Settings, problem

INHERITED = (
    "dataset",
    "backbone",
    "ffn",
    "addons",
    "augmentation",
    "num_classes",
    "estimator",
    "recipe",
    "seed",
)
"""The parts of a spec that a run shares with its parent run. Only the add-ons' settings can differ."""


class Parent(Settings):
    """The settings of the parent run, whose weights a method starts from.

    Whatever a config sets applies to the parent too. The rest comes from the parent method's own recipe.
    """

    method: dict[str, Any] = Field({}, description="Method settings that apply to the parent run only.")
    training: dict[str, Any] = Field({}, description="Training settings that apply to the parent run only.")
    addons: dict[str, Any] = Field(
        {},
        exclude_if=lambda addons: not addons,
        description="Settings of the run's add-ons that apply to the parent run only, by add-on.",
    )
    run: Annotated[Location | None, NotInKey()] = Field(
        None,
        description="A finished run to start from, as DIR/runs/HASH. If unset, one is trained or reused.",
    )


class ChildParams(ComponentSpec):
    """The base of the `Params` of a method that starts from another method's finished run.

    Attributes:
        parent: The settings of the parent run.
    """

    shared_with_parent: ClassVar[tuple[str, ...]] = ()
    """The parameters that set the shapes of the inherited weights, and so must equal the parent's."""

    parent: Parent = Parent()

    @model_validator(mode="after")
    def _fit_the_parents_weights(self) -> Self:
        for name in self.shared_with_parent:
            own = getattr(self, name)
            if (parents := self.parent.method.get(name, own)) != own:
                raise problem(f"is {own}, but the parent's is {parents}. Make them equal.", name)
        return self
