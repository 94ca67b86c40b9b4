import torch
import torch.nn.functional as F

from gcdbench.cluster import SemiSupervisedKMeans
from gcdbench.extend import Addon, Term, register


@register("addon", "simplex-targets")
class SimplexTargets(Addon):
    """Pulls each image towards its cluster's corner of a fixed simplex, as in neural collapse."""

    def __init__(self, params, setup):
        super().__init__(params, setup)
        basis = torch.nn.init.orthogonal_(torch.empty(setup.num_classes, setup.width))
        self.register_buffer("corners", F.normalize(basis - basis.mean(dim=0), dim=1))
        self.register_buffer("clusters", torch.zeros(setup.num_images, dtype=torch.long))

    def before_epoch(self, epoch):
        if epoch.index % 2 == 0:
            features = F.normalize(epoch.embed_centre_crops()["features"], dim=1)
            kmeans = SemiSupervisedKMeans(len(self.corners), random_state=epoch.random)
            self.clusters.copy_(torch.as_tensor(kmeans.fit_predict(features.cpu(), epoch.labels.cpu())))

    def loss(self, encoded, outputs, batch):
        similarity = F.cosine_similarity(
            outputs["features"].float(), self.corners[self.clusters[batch.images]]
        )
        return {"alignment": Term(0.3, 1 - similarity.mean())}
