"""What the encoder is given."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Inputs:
    """A batch of B views: either pixels, or the tokens that the frozen blocks made of them.

    Attributes:
        pixels: Normalised images (B, 3, H, W). None when the run reads a token bank.
        tokens: The frozen blocks' output (B, T, D). None when the run has live views.
        masks: The stored masks of the N patches (B, N, K), if there are tokens and the FFN reads masks.
    """

    pixels: Tensor | None = None
    tokens: Tensor | None = None
    masks: Tensor | None = None
