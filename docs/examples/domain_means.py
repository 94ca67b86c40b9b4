import torch.nn.functional as F

from gcdbench.extend import Addon, Term, register


@register("addon", "domain-means")
class DomainMeans(Addon):
    """Pulls the mean feature of each domain towards that of the whole batch."""

    uses_groups = True  # from dataset.group_column

    def __init__(self, params, setup):
        super().__init__(params, setup)
        self.domains = setup.num_groups

    def loss(self, encoded, outputs, batch):
        features = F.normalize(encoded.features.float(), dim=1)
        members = F.one_hot(batch.groups, self.domains).float()  # (rows, domains)
        sums = members.T @ (features - features.mean(dim=0))
        gaps = sums.square().sum(dim=1) / members.sum(dim=0).clamp_min(1)
        return {"gap": Term(1.0, gaps.sum() / len(features))}
