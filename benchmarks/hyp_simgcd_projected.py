"""A plugin that shows what Hyp-SimGCD's lack of a projection MLP does. `docs/results.md` has the command."""

from collections.abc import Mapping

from gcdbench.extend import Batch, Encoded, Setup, Term, projection_mlp, register
from gcdbench.methods.hypcd import HypSimGCD
from gcdbench.methods.hypcd.gcd import blended_contrastive


@register("method", "hyp-simgcd-projected")
class Projected(HypSimGCD):
    """Hyp-SimGCD with SimGCD's projection MLP between the features and the contrastive losses."""

    def __init__(self, params: HypSimGCD.Params, setup: Setup) -> None:
        super().__init__(params, setup)
        self.projector = projection_mlp(setup.width, 2048, 256)

    def loss(self, encoded: Encoded, batch: Batch) -> Mapping[str, Term]:
        """Replace the four contrastive terms with those of the MLP's output."""
        params, points = self.params, self.ball.embed(self.projector(encoded.features))
        distance_weight = params.distance_weight_at(batch.epoch, self.epochs)
        return dict(super().loss(encoded, batch)) | blended_contrastive(
            self.ball, points, batch.labels, params, distance_weight, params.angle_temperature_scale
        )
