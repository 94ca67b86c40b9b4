"""What a backbone declares and gives."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import Field

from gcdbench.core.errors import InputError
from gcdbench.core.registry import Component, ComponentSpec

if TYPE_CHECKING:
    from timm.models.vision_transformer import VisionTransformer

_LARGEST_IMAGE = 2048


@dataclass(frozen=True)
class Architecture:
    patch_size: int
    width: int
    depth: int
    prefix_tokens: int = 1
    """The class token and any registers, which are not patches."""
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    obstacle_to_variants: str = ""
    """Why no FFN variant can be built into it."""


class BackboneParams(ComponentSpec):
    image_size: int = Field(
        224, ge=1, le=_LARGEST_IMAGE, description="side of a view in pixels; a multiple of the patch size"
    )
    trained_blocks: int = Field(1, ge=0, description="how many of the last blocks are trained")


class Backbone(Component, ABC):
    """A pretrained timm ViT. Making one is cheap: weights are read by `load` alone."""

    kind = "backbone"
    Params: ClassVar[type[BackboneParams]] = BackboneParams
    least_params = BackboneParams
    architecture: Architecture

    def __init__(self, params: BackboneParams) -> None:
        self.params = params
        patch, depth = self.architecture.patch_size, self.architecture.depth
        if params.image_size % patch:
            nearest = max(1, round(params.image_size / patch)) * patch
            raise InputError(
                f"backbone.image_size: {params.image_size} is no multiple of the {patch}-pixel patches of "
                f"'{params.name}'. The nearest valid value is {nearest}."
            )
        if params.trained_blocks > depth:
            raise InputError(
                f"backbone.trained_blocks: '{params.name}' has {depth} blocks, not {params.trained_blocks}. "
                f"The nearest valid value is {depth}."
            )

    @classmethod
    def recipe(cls, params: BackboneParams) -> Mapping[str, Any]:
        """Defaults for the rest of a spec."""
        return {}

    @property
    def cut(self) -> int:
        """How many blocks the frozen prefix has. The last block is always left to the tail."""
        return self.architecture.depth - max(1, self.params.trained_blocks)

    @property
    def patches(self) -> int:
        return (self.params.image_size // self.architecture.patch_size) ** 2

    @property
    def tokens(self) -> int:
        return self.architecture.prefix_tokens + self.patches

    @abstractmethod
    def fingerprint(self) -> str:
        """A hash of the weights. It may change once, when `prepare` first downloads them."""

    def prepare(self, *, download: bool) -> None:
        """Make sure that `load` will work on this machine, or raise `InputError`."""

    def files(self) -> list[Path]:
        """What `load` reads, as far as it is on this machine."""
        return []

    @abstractmethod
    def load(self) -> "VisionTransformer":
        """A new copy of the pretrained model, for the image size of the parameters."""
