"""What the encoder is given."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Inputs:
    """A batch of B views: their pixels, or the tokens that the frozen blocks made of them, or both.

    Attributes:
        pixels: Normalised images (B, 3, H, W). None when the run reads a token bank.
        tokens: The frozen blocks' output (B, T, D). None when a component has `pixels` in its `reads`.
        masks: The masks of the N patches (B, N, K), if a token bank stores them.
    """

    pixels: Tensor | None = None
    tokens: Tensor | None = None
    masks: Tensor | None = None
