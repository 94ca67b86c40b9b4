"""The base class of FFN variants. Shapes have B images, T tokens, N patches and D channels."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import Field
from torch import Tensor, nn

from gcdbench.components.primitives import Primitives, PrimitiveSettings
from gcdbench.components.upstream import Upstream
from gcdbench.core.papers import Paper
from gcdbench.core.registry import Component, ComponentSpec, Read

if TYPE_CHECKING:
    from timm.layers import Mlp

MOST_UNITS = 256
"""The limit on K and on M, so that even the narrowest ViT has a neuron for every unit."""


@dataclass(frozen=True)
class Context:
    """What an FFN may know beyond its input.

    That input holds every token or, in the last block, the class token alone. The class token's output must
    be the same in both cases.

    Attributes:
        prefix_tokens: The number of tokens before the patches: the class token and any registers.
        patch_inputs: The patches' FFN input (B, N, D) without gradient, if the FFN reads `patch_inputs`.
        masks: The primitives' masks (B, N, K), if the FFN reads `masks` and its input includes the patches.
    """

    prefix_tokens: int
    patch_inputs: Tensor | None = None
    masks: Tensor | None = None


@dataclass(frozen=True)
class FFNOutput:
    """What an FFN returns.

    Attributes:
        tokens: The output, in the shape of the input.
        loss: A scalar that is added to the method's loss, such as a balance loss.
        logs: Scalars or vectors by name. Their means over each epoch enter the history.
    """

    tokens: Tensor
    loss: Tensor | None = None
    logs: Mapping[str, Tensor] = field(default_factory=dict)


class FFNParams(ComponentSpec):
    """The parameters that every FFN variant has."""

    blocks: int = Field(
        2,
        ge=1,
        description="Number of last blocks whose FFN is replaced. It cannot exceed the trained blocks.",
    )


class MaskParams(FFNParams):
    """The parameters of an FFN that reads the masks of ConGCD's visual primitives."""

    K: int = Field(8, ge=1, le=MOST_UNITS, description="Number K of primitives. Each has one dominant unit.")
    primitives: PrimitiveSettings = Field(PrimitiveSettings(), description="How the primitives are trained.")


class FFN(Component, nn.Module, ABC):
    """Replaces the feed-forward layer of the last blocks.

    Pretrained weights that it keeps train at `training.backbone_lr_scale`, and its new weights at
    `training.ffn_lr_scale`.

    Args:
        params: The validated `Params`.
        mlp: The block's pretrained FFN, a timm `Mlp`.

    Attributes:
        reads: What it needs beyond its input: `patch_inputs` and `masks` fill the `Context`. With
            `patch_outputs`, its input holds every token in the last block too.
        allows_replay: Whether a GPU may replay it within a CUDA graph, on the same terms as a method.
        published_settings: The settings under `ffn` that its paper has, where a default may differ.
        unpublished: The settings under `ffn` that its paper leaves open, as dotted keys.
    """

    kind = "ffn"
    Params: ClassVar[type[ComponentSpec]] = FFNParams
    least_params = FFNParams
    reads: frozenset[Read] = frozenset()
    allows_replay: ClassVar[bool] = False
    published_settings: ClassVar[Mapping[str, Any]] = {}
    unpublished: ClassVar[tuple[str, ...]] = ()
    _treats_each_image_alone = False
    """If it has no loss and its logs are means over the images, a batch may be run in pieces."""

    def __init__(self, params: ComponentSpec, mlp: "Mlp") -> None:
        super().__init__()
        self.params = params

    @classmethod
    def defaults(cls, family: str) -> Mapping[str, Any]:
        """Sets defaults that depend on the backbone.

        Args:
            family: The backbone's family, such as `dino` or `dinov2`.

        Returns:
            Values for its own `Params`.
        """
        return {}

    @classmethod
    def paper(cls, dataset: str, backbone: str, method: str) -> Paper:
        """Says what its authors have published for a run.

        Args:
            dataset: The benchmark's name, such as `cub`.
            backbone: The backbone's standard name, such as `dinov2-vitb14`.
            method: The name of the run's method.

        Returns:
            By default, its `published_settings` and what is `unpublished`.
        """
        return Paper({"ffn": cls.published_settings}, [f"ffn.{key}" for key in cls.unpublished])

    @classmethod
    def upstream(cls, params: Any, reads: frozenset[Read]) -> Sequence[Upstream]:
        """Declares the models that must be trained before the run.

        Args:
            params: The validated `Params`.
            reads: What the run's method and add-ons read from the network.

        Returns:
            The stages, in order. By default these are the primitives, if `params` is a `MaskParams`.
        """
        if isinstance(params, MaskParams) and cls._masks_matter(params, reads):
            return [Primitives(params.K, params.primitives)]
        return []

    @classmethod
    def warnings(cls, params: Any, reads: frozenset[Read]) -> dict[str, str]:
        """Warns of settings under which the variant is not what its name suggests.

        Args:
            params: The validated `Params`.
            reads: What the run's method and add-ons read from the network.

        Returns:
            Messages by a short name. The plan shows them, and they are stored on the row.
        """
        if not isinstance(params, MaskParams) or cls._masks_matter(params, reads):
            return {}
        return {
            "no-primitives": "With the FFN of one block replaced, masks cannot reach the class token, so no "
            "primitives are trained and K only counts units. Use two blocks to study ConGCD."
        }

    @classmethod
    def _masks_matter(cls, params: MaskParams, reads: frozenset[Read]) -> bool:
        """Masks change only patch tokens, which reach the class token through a later block's attention."""
        return params.blocks > 1 or "patch_outputs" in reads | cls.reads

    @abstractmethod
    def forward(self, z: Tensor, context: Context) -> FFNOutput:
        """Computes the layer.

        Args:
            z: The normalised tokens (B, T, D). In the last block T may be 1, for the class token alone.
            context: The patches' inputs and masks, as far as `reads` asks for them.

        Returns:
            The output tokens (B, T, D), with an optional loss and logs.
        """

    def lr_scales(self, backbone: float, ffn: float) -> Mapping[Tensor, float]:
        """Gives some of its weights a learning rate of their own.

        Args:
            backbone: The run's `training.backbone_lr_scale`.
            ffn: The run's `training.ffn_lr_scale`.

        Returns:
            For each such weight, the factor on `training.lr`.
        """
        return {}

    def received(self, z: Tensor, context: Context) -> Mapping[str, Tensor]:
        """Gives the report its maps of where the units look.

        Args:
            z: As for `forward`.
            context: As for `forward`.

        Returns:
            For each named group of units, how much of each patch it gets, as (B, N).
        """
        return {}


def obstacle_to_variants(vit: Any) -> str:
    """Returns the reason why no FFN variant fits into a timm ViT, or an empty string if variants fit."""
    from timm.layers import Mlp

    if vit.cls_token is None:
        return "it has no class token"
    mlp = vit.blocks[-1].mlp
    plain = type(mlp) is Mlp and isinstance(mlp.norm, nn.Identity) and mlp.fc1.bias is not None
    return "" if plain else "its FFN is not two plain layers"
