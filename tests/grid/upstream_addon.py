"""A plugin for the tests: an add-on that prints, and declares a kind of stage that gcdbench does not know."""

import torch

from gcdbench.extend import Addon, Term, Upstream, register


class Centre(Upstream):
    """Learns the mean of the frozen blocks' class tokens."""

    kind = "centre"
    epochs = 2

    def identity(self):
        return None

    def build(self, backbone):
        return torch.nn.ParameterDict({"mean": torch.zeros(backbone.architecture.width)})

    def optimiser(self, model):
        return torch.optim.SGD(model.parameters(), lr=1.0)

    def train_epoch(self, model, optimiser, data, epoch):
        tokens = torch.cat([inputs.tokens[:, 0] for inputs in data.all_centre_crops()])
        loss = (model["mean"] - tokens).square().mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        return loss.item()


@register("addon", "centred")
class Centred(Addon):
    """Pulls the features towards that mean."""

    @classmethod
    def upstream(cls, params, reads):
        return [Centre()]

    def __init__(self, params, setup):
        super().__init__(params, setup)
        self.register_buffer("mean", setup.upstream("centre")["mean"].detach())

    def before_epoch(self, epoch):
        print(f"centred: epoch {epoch.index}")

    def loss(self, encoded, outputs, batch):
        return {"pull": Term(0.1, (encoded.features - self.mean).square().mean())}
