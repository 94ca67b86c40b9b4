"""The settings of continual GCD, in which unlabelled images of further classes arrive in stages."""

from typing import TYPE_CHECKING

from pydantic import Field

from gcdbench.core import registry
from gcdbench.core.errors import InputError
from gcdbench.core.settings import Seed, Settings

if TYPE_CHECKING:
    from gcdbench.config.spec import RunSpec

OF_TRAINING = ("epochs", "lr_scale")
"""The settings that say how the later stages train. The others decide which images each stage has."""


class Continual(Settings):
    """The settings under `continual`. Stage 0 has labelled images only, and trains as `training` says."""

    stages: int = Field(5, ge=1, le=1000, description="Number of unlabelled stages after stage 0.")
    order_seed: Seed = Field(0, description="Seed of the order in which classes arrive, and of their images.")
    labelled_fraction: float = Field(
        0.8, gt=0, lt=1, description="The fraction of each known class that stage 0 gets, with labels."
    )
    new_images: int | None = Field(
        None,
        ge=1,
        description="Number of images of each class in the stage in which it arrives. The default is the "
        "published one, or else 80% of the median class.",
    )
    earlier_images: int | None = Field(
        None,
        ge=0,
        description="Number of images of each earlier class in a stage. The default is the published one, "
        "or else 5% of the median class.",
    )
    data_fraction: float = Field(
        1.0,
        gt=0,
        le=1,
        description="For a smaller problem: uses only this fraction of each class's training and test "
        "images, and scales the two default numbers of images to match.",
    )
    epochs: int = Field(
        30, ge=1, le=1_000_000, description="Number of epochs of each later stage. The last one is scored."
    )
    lr_scale: float = Field(0.1, gt=0, description="Multiplies `training.lr` in the later stages.")

    def draw(self) -> dict[str, object]:
        """Selects the settings that decide which images each stage has.

        Returns:
            Their values by name.
        """
        return self.model_dump(exclude=set(OF_TRAINING))


def require_protocol(name: str, *, is_continual: bool) -> None:
    """Refuses a method that cannot serve this kind of run."""

    def serves(method: str) -> bool:
        own = registry.get("method", method)
        return "continual" in own.protocols and not own.parent_method

    if not is_continual and "static" not in registry.get("method", name).protocols:
        raise InputError(f"method: '{name}' is for continual GCD. Add `continual: {{stages: 5}}`.")
    if is_continual and not serves(name):
        raise InputError(
            f"method: '{name}' cannot train stage by stage, so it cannot be run with `continual`. Choices: "
            f"{', '.join(filter(serves, registry.names('method')))}. A method of your own that can says so "
            "in its `protocols`, and has no `parent_method`."
        )


def require_fitting(spec: "RunSpec") -> None:
    """Refuses the settings that a continual run would have to ignore."""
    if not spec.continual:
        return
    if spec.num_classes != "given":
        raise InputError("num_classes: a continual run is told how many classes arrive. Set it to `given`.")
    if spec.component("evaluator").needs_labels:
        raise InputError(
            f"evaluator: '{spec.evaluator.name}' needs labelled images, and only stage 0 of a continual run "
            "has any. Use `classifier` or `kmeans`."
        )
    if spec.held_out:
        raise InputError("held_out: a continual run is always scored on the test images. Remove it.")
    if (fraction := type(spec.dataset).model_fields["labelled_fraction"].default) != getattr(
        spec.dataset, "labelled_fraction", fraction
    ):
        raise InputError("dataset.labelled_fraction: a continual run takes continual.labelled_fraction.")
