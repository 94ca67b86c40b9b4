"""What an FFN variant is given and gives."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import Field
from torch import Tensor, nn

from gcdbench.components.primitives import PrimitiveSettings
from gcdbench.core.registry import Component, ComponentSpec, Read

if TYPE_CHECKING:
    from timm.layers import Mlp

MOST_UNITS = 256
"""Of each kind, so that even the narrowest ViT has a neuron for every unit."""


@dataclass(frozen=True)
class Context:
    """What an FFN may know beyond its input.

    That input is every token or, in the last block, the class token alone. The class token's output must be
    the same in both cases.
    """

    prefix_tokens: int
    patch_inputs: Tensor | None = None
    """The patches' FFN input (images, patches, width), without gradient, if the FFN reads it."""
    masks: Tensor | None = None
    """(images, patches, K), if the FFN reads masks and its input includes the patches."""


@dataclass(frozen=True)
class FFNOutput:
    tokens: Tensor
    loss: Tensor | None = None
    """Added to the method's loss."""
    logs: Mapping[str, Tensor] = field(default_factory=dict)
    """Scalars or vectors, whose means over an epoch enter the history."""


class FFNParams(ComponentSpec):
    blocks: int = Field(2, ge=1, description="last blocks whose FFN is replaced; at most the trained ones")


class MaskParams(FFNParams):
    """The parameters of an FFN that reads masks."""

    K: int = Field(8, ge=1, le=MOST_UNITS, description="primitives, each with a dominant unit")
    primitives: PrimitiveSettings = PrimitiveSettings()


class FFN(Component, nn.Module, ABC):
    """Built from a block's pretrained MLP.

    Parameters of that MLP which it keeps train at the backbone's rate, and all others at the FFN's.
    """

    kind = "ffn"
    Params: ClassVar[type[ComponentSpec]] = FFNParams
    least_params = FFNParams
    reads: ClassVar[frozenset[Read]] = frozenset()
    """With `patch_outputs`, its input is every token in the last block too."""

    def __init__(self, params: ComponentSpec, mlp: "Mlp") -> None:
        super().__init__()
        self.params = params

    @abstractmethod
    def forward(self, z: Tensor, context: Context) -> FFNOutput: ...

    def received(self, z: Tensor, context: Context) -> Mapping[str, Tensor]:
        """For the report: by a name, how much of each patch some of its units get, as (images, patches)."""
        return {}


def obstacle_to_variants(vit: Any) -> str:
    """Why no variant can be built into a timm ViT, or nothing."""
    from timm.layers import Mlp

    if vit.cls_token is None:
        return "it has no class token"
    mlp = vit.blocks[-1].mlp
    plain = type(mlp) is Mlp and isinstance(mlp.norm, nn.Identity) and mlp.fc1.bias is not None
    return "" if plain else "its FFN is not two plain layers"
