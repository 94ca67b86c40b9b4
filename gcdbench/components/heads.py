"""The heads that GCD methods put on top of the backbone's features."""

import torch.nn.functional as F
from torch import Tensor, nn

from gcdbench.components.precision import full_precision


def projection_mlp(width: int, hidden_width: int, output_width: int) -> nn.Sequential:
    """Build DINO's projection MLP: three linear layers with GELU between them, and no batch norm.

    Args:
        width: The input size, which is the size of the backbone's features.
        hidden_width: The size of the two hidden layers.
        output_width: The output size.

    Returns:
        A module that maps a tensor of shape `(N, width)` to one of shape `(N, output_width)`.

    Examples:
        >>> import torch
        >>> projection_mlp(384, 2048, 256)(torch.randn(8, 384)).shape
        torch.Size([8, 256])
    """
    layers = [
        nn.Linear(width, hidden_width),
        nn.Linear(hidden_width, hidden_width),
        nn.Linear(hidden_width, output_width),
    ]
    for layer in layers:
        nn.init.normal_(layer.weight, std=0.02)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.GELU(), layers[1], nn.GELU(), layers[2])


class Prototypes(nn.Linear):
    """A cosine classifier, with one learned prototype for each output.

    The prototypes are initialised like the rows of a linear layer, with a length of about 0.58. The output
    does not depend on that length, but the prototypes' effective learning rate does.

    Args:
        width: The size of the features.
        count: The number of prototypes, such as the number of classes.

    Examples:
        >>> import torch
        >>> Prototypes(384, count=10)(torch.randn(8, 384)).shape
        torch.Size([8, 10])
    """

    def __init__(self, width: int, count: int) -> None:
        super().__init__(width, count, bias=False)

    @full_precision
    def forward(self, features: Tensor) -> Tensor:
        """Compute the cosine between each feature vector and each prototype.

        Args:
            features: A tensor of shape `(..., width)`.

        Returns:
            Cosines from -1 to 1, of shape `(..., count)`.
        """
        return F.linear(F.normalize(features, dim=-1), F.normalize(self.weight, dim=-1))
