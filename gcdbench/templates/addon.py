from collections.abc import Mapping

import torch.nn.functional as F
from torch import Tensor

from gcdbench import losses
from gcdbench.extend import Addon, Batch, ComponentSpec, Encoded, Field, Term, register


@register("addon", "new-component")
class NewComponent(Addon):
    """A loss term that pulls the features of an image's views together."""

    # Each parameter is a config key and can be a grid axis, as addons.new-component.weight.
    class Params(ComponentSpec):
        weight: float = Field(0.1, ge=0, description="Weight of the term in the method's loss.")

    params: Params

    # An add-on can also own weights, wrap the trained blocks, and change the method's terms, its features or
    # their gradient. See help(gcdbench.extend.Addon).
    def loss(self, encoded: Encoded, outputs: Mapping[str, Tensor], batch: Batch) -> Mapping[str, Term]:
        # Rows are the first view of every image, then the second. An unlabelled row's label is -1.
        # `outputs` holds what the method predicts for them, such as SimGCD's "logits".
        features = encoded.features
        distance = 1 - F.cosine_similarity(features, losses.other_view(features)).mean()
        return {"agreement": Term(self.params.weight, distance)}
