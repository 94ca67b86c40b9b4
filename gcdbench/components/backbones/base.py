"""The base class of backbones, their common settings, and the description of their architecture."""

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
    """The sizes of a ViT, which gcdbench needs before it loads the model.

    Attributes:
        patch_size: The side of a patch, in pixels.
        width: The size D of a token.
        depth: The number of blocks.
        prefix_tokens: The number of tokens before the patches: the class token and any registers.
        mean: The mean of each colour channel, for normalising pixels from 0 to 1.
        std: The standard deviation of each colour channel.
        obstacle_to_variants: Why the model's FFN cannot be replaced by a variant. Empty if it can.
    """

    patch_size: int
    width: int
    depth: int
    prefix_tokens: int = 1
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    obstacle_to_variants: str = ""


class BackboneParams(ComponentSpec):
    """The settings that every backbone has. A backbone's own `Params` extends this class."""

    image_size: int = Field(
        224,
        ge=1,
        le=_LARGEST_IMAGE,
        description="The side of a view in pixels. It must be a multiple of the patch size.",
    )
    trained_blocks: int = Field(
        1, ge=0, description="The number of blocks that train, counted from the last."
    )


class Backbone(Component, ABC):
    """The base class of backbones, which are pretrained timm ViTs.

    Creating one must be cheap, because configs are validated that way. Only `load` reads the weights.

    Args:
        params: The backbone's settings, an instance of its `Params`.

    Attributes:
        architecture: The model's sizes and normalisation.
    """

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
                f"backbone.image_size: {params.image_size} is not a multiple of the {patch}-pixel patches of "
                f"'{params.name}'. The nearest valid value is {nearest}."
            )
        if params.trained_blocks > depth:
            raise InputError(
                f"backbone.trained_blocks: '{params.name}' has {depth} blocks, not {params.trained_blocks}. "
                f"The nearest valid value is {depth}."
            )

    @classmethod
    def recipe(cls, params: BackboneParams) -> Mapping[str, Any]:
        """Sets defaults for other sections of a config.

        Args:
            params: The backbone's settings.

        Returns:
            The defaults by section, such as `{"training": {"backbone_lr_scale": 0.1}}`.
        """
        return {}

    @classmethod
    def standard_name(cls, params: BackboneParams) -> str:
        """Names the pretrained network, whatever loads it. Recipes and published scores go by this name.

        Args:
            params: The backbone's settings, which may not have been validated yet.

        Returns:
            A name such as `dino-vitb16`, which starts with the family. By default it is the registered name.
        """
        return params.name

    @classmethod
    def family(cls, params: BackboneParams) -> str:
        """Names the pretraining that networks of several sizes share.

        Args:
            params: The backbone's settings.

        Returns:
            The first part of the standard name, such as `dino` or `dinov2`.
        """
        return cls.standard_name(params).partition("-")[0]

    @property
    def cut(self) -> int:
        """The number of frozen blocks whose output a token bank stores. The last block is never one."""
        return self.architecture.depth - max(1, self.params.trained_blocks)

    @property
    def patches(self) -> int:
        """The number of patches in a view."""
        return (self.params.image_size // self.architecture.patch_size) ** 2

    @property
    def tokens(self) -> int:
        """The number of tokens in a view, with the class token and any registers."""
        return self.architecture.prefix_tokens + self.patches

    @abstractmethod
    def fingerprint(self) -> str:
        """Identifies the weights. It is part of every run's hash.

        Returns:
            A hash of their content. It may change once, when `prepare` first downloads them.
        """

    @property
    def is_identified(self) -> bool:
        """Whether `fingerprint` is final. It is not for weights that must first be downloaded and hashed."""
        return True

    def prepare(self, *, download: bool) -> None:
        """Checks that `load` will work on this machine. It is called once, before any run starts.

        Args:
            download: Whether missing weights may be downloaded. It is false in a dry run.

        Raises:
            InputError: If the weights are missing or do not fit the model.
        """

    def files(self) -> list[Path]:
        """Lists the files that `load` reads, so that every node of a cluster can be checked for them.

        Returns:
            Those that are on this machine.
        """
        return []

    @abstractmethod
    def load(self) -> "VisionTransformer":
        """Builds the model and loads its pretrained weights.

        Returns:
            A new copy on every call, for images of `params.image_size` pixels.
        """
