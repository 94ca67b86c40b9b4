"""The settings of a method that starts from another's finished run."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, model_validator

from gcdbench.core import registry
from gcdbench.core.errors import InputError, suggest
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
    """Parameters that must equal the parent's, so that the heads whose shapes they set are always taken."""

    parent: Parent = Parent()

    @model_validator(mode="after")
    def _fit_the_parents_weights(self) -> Self:
        for name in self.shared_with_parent:
            own = getattr(self, name)
            if (parents := self.parent.method.get(name, own)) != own:
                raise problem(f"is {own}, but the parent's is {parents}. Make them equal.", name)
        return self


def require_possible_parents(name: str) -> None:
    """Refuses a method whose `parent_method`, or that one's, could never give it starting weights."""
    line = [name]
    while parent := (method := registry.get("method", line[-1])).parent_method:
        start = f"method: '{line[-1]}' has the parent_method '{parent}'"
        if not issubclass(method.Params, ChildParams):
            raise InputError(f"{start}, so its `Params` must also extend gcdbench.extend.ChildParams.")
        if parent not in (methods := registry.names("method")):
            raise InputError(
                f"{start}, which does not exist. {suggest(parent, methods)}{registry.breakage()}"
            )
        if parent in line:
            raise InputError(f"{start}, which would have to start from itself. Name another.")
        if not registry.get("method", parent).trains:
            raise InputError(
                f"{start}, which trains no weights. Remove it, to start from the pretrained ones."
            )
        line.append(parent)
