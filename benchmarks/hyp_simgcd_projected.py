"""A plugin that shows what Hyp-SimGCD's lack of a projection MLP does. `docs/results.md` has the command."""

from torch import Tensor

from gcdbench.extend import Setup, projection_mlp, register
from gcdbench.methods.hypcd import HypSimGCD


@register("method", "hyp-simgcd-projected")
class Projected(HypSimGCD):
    """Hyp-SimGCD with SimGCD's projection MLP between the features and the contrastive losses."""

    def __init__(self, params: HypSimGCD.Params, setup: Setup) -> None:
        super().__init__(params, setup)
        self.projector = projection_mlp(setup.width, 2048, 256)

    def points(self, features: Tensor) -> Tensor:
        return self.ball.embed(self.projector(features))
