import torch
import torch.nn.functional as F

from gcdbench.extend import Addon, Field, Term, register


@register("addon", "memory-bank")
class MemoryBank(Addon):
    """Pulls each view towards its image's feature, averaged over the epochs."""

    class Params(Addon.Params):
        momentum: float = Field(0.7, ge=0, lt=1, description="Share of the memory that a refresh keeps.")
        every: int = Field(1, ge=1, description="Number of epochs between two refreshes.")

    def __init__(self, params, setup):
        super().__init__(params, setup)
        self.register_buffer("memory", torch.zeros(setup.num_images, setup.width))  # saved with the weights

    def before_epoch(self, epoch):
        if epoch.index % self.params.every == 0:
            features = F.normalize(epoch.embed_centre_crops()["features"], dim=1)
            self.memory.copy_(F.normalize(features.lerp(self.memory, self.params.momentum), dim=1))

    def loss(self, encoded, outputs, batch):
        similarity = F.cosine_similarity(outputs["features"].float(), self.memory[batch.images])
        return {"agreement": Term(0.5, 1 - similarity.mean())}
