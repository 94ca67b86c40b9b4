"""Happy: continual GCD that neither favours the earlier classes nor forgets them."""

import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from gcdbench.components import losses
from gcdbench.components.clustering.kmeans import kmeans
from gcdbench.components.heads import projection_mlp
from gcdbench.components.network.tail import Encoded
from gcdbench.components.precision import full_precision
from gcdbench.core.papers import Paper
from gcdbench.core.registry import register
from gcdbench.methods.base import Batch, Epoch, Setup, Term
from gcdbench.methods.simgcd import SimGCD


@register("method", "happy")
class Happy(SimGCD):
    """Continual GCD with a balanced classifier, replayed class means and feature distillation.

    Ma et al., "Happy: A Debiased Learning Framework for Continual Generalized Category Discovery",
    NeurIPS 2024. Where the paper and the authors' code differ, this follows the code.

    Stage 0 is SimGCD on the labelled images. Each later stage minimises

        loss = distillation + nce + group entropy + replay + feature distillation

    - `distillation` and `nce` are SimGCD's.
    - The group entropy spreads the predictions evenly between the earlier and the new classes, and within
      each of the two groups.
    - `replay` classifies features that are drawn around the stored mean of each earlier class. Classes that
      resemble the others are drawn more often.
    - `feature_distillation` keeps the features close to those of the previous stage's model.

    The new classes' prototypes start at the k-means centres that are least like any earlier prototype.
    """

    title = "Happy"
    citation = "Ma et al., Happy: A Debiased Learning Framework for Continual GCD, NeurIPS 2024"
    protocols = frozenset({"continual"})
    first_stage = "simgcd"

    class Params(SimGCD.Params):
        group_entropy_weight: float = Field(1.0, ge=0, description="Weight of the three entropy terms.")
        kmeans_start: bool = Field(
            True, description="Whether new prototypes start at k-means centres, and not at random."
        )
        replay_weight: float = Field(1.0, ge=0, description="Weight of the replay of earlier classes.")
        feature_distillation_weight: float = Field(
            1.0, ge=0, description="Weight of the squared distance from the previous stage's features."
        )
        entropy_between: float = Field(
            1.0, ge=0, description="Further factor on the entropy term between earlier and new classes."
        )
        entropy_old: float = Field(1.0, ge=0, description="Further factor on that among earlier classes.")
        entropy_new: float = Field(1.0, ge=0, description="Further factor on that among new classes.")
        later_teacher_temperature: float = Field(
            0.05, gt=0, description="Temperature of the self-distillation targets after stage 0."
        )
        hardness_temperature: float = Field(
            0.1, gt=0, description="Softmax temperature of the classes' probabilities of being replayed."
        )
        radius_scale: float = Field(1.0, ge=0, description="Multiplies the noise on a replayed class mean.")

    params: Params
    means: Tensor
    """The unit mean feature of each class, `(K, D)`. A row is filled when its class's stage ends."""
    radius: Tensor
    """The known classes' standard deviation along one feature, a scalar."""

    def __init__(self, params: Params, setup: Setup) -> None:
        super().__init__(params, setup)
        self.old, self.previous = setup.num_earlier, setup.previous
        self.register_buffer("means", torch.zeros(setup.num_classes, setup.width))
        self.register_buffer("radius", torch.zeros(()))

    @classmethod
    def paper(cls, dataset: str, backbone: str, method: str) -> Paper:
        """The authors give commands for CIFAR-100 and CUB only."""
        return Paper() if dataset in ("cifar100", "cub") else Paper(unknown=["method.entropy_weight"])

    def start_stage(self, epoch: Epoch) -> None:
        """Start the projection MLP afresh, and move the new prototypes to the least familiar clusters."""
        params, rows = self.params, self.prototypes.weight
        fresh = projection_mlp(rows.shape[1], params.hidden_width, params.projection_width)
        self.projector.load_state_dict(fresh.state_dict())
        if params.kmeans_start:
            features = F.normalize(epoch.embed_centre_crops()["features"], dim=1)
            centres = F.normalize(kmeans(features, len(rows), seed=0).centres, dim=1)
            familiarity = self.prototypes(centres)[:, : self.old].amax(dim=1)
            chosen = familiarity.argsort(stable=True)[: len(rows) - self.old]
            rows[self.old :] = centres[chosen] * rows[self.old :].norm(dim=1).mean()

    def loss(self, encoded: Encoded, batch: Batch) -> Mapping[str, Term]:
        """Compute the loss of a later stage. A part whose weight is 0 is left out."""
        if not self.old:
            return super().loss(encoded, batch)
        params, features = self.params, encoded.features
        logits, temperature = self.prototypes(features), params.student_temperature
        distillation = losses.self_distillation(logits, temperature, params.later_teacher_temperature)
        terms = {
            "distillation": Term(1.0, distillation),
            "nce": Term(1.0, losses.info_nce(self.projector(features), params.nce_temperature)),
        }
        if weight := params.group_entropy_weight:
            between, old, new = group_entropies(logits, self.old, temperature)
            terms["entropy_between"] = Term(weight * params.entropy_between, between)
            terms["entropy_old"] = Term(weight * params.entropy_old, old)
            terms["entropy_new"] = Term(weight * params.entropy_new, new)
        if weight := params.replay_weight:
            classes = torch.multinomial(self.replay_probabilities(), len(features), replacement=True)
            means = self.means[classes]
            replayed = self.prototypes(means + params.radius_scale * self.radius * torch.randn_like(means))
            terms["replay"] = Term(weight, losses.labelled_cross_entropy(replayed, classes, temperature))
        if weight := params.feature_distillation_weight:
            before = self.previous(batch.inputs)["features"]
            moved = F.normalize(features.float(), dim=1) - F.normalize(before.float(), dim=1)
            terms["feature_distillation"] = Term(weight, moved.square().sum(dim=1).mean())
        return terms

    def replay_probabilities(self) -> Tensor:
        """Give each earlier class a probability that grows with its mean's likeness to the others' means.

        Returns:
            The probabilities, of shape `(earlier classes,)`.
        """
        means = self.means[: self.old]
        hardness = (means * (means.sum(dim=0) - means)).sum(dim=1) / (self.old - 1)
        return (hardness / self.params.hardness_temperature).softmax(dim=0)

    def end_stage(self, outputs: Mapping[str, Tensor], labels: Tensor) -> None:
        """Store the means of this stage's classes. After stage 0, the predictions stand in for the labels."""
        features = F.normalize(outputs["features"], dim=1)
        classes = outputs["logits"].argmax(dim=1) if self.old else labels
        members = {new: features[classes == new] for new in range(self.old, len(self.means))}
        for new, own in members.items():
            self.means[new] = F.normalize(own.mean(dim=0) if len(own) else self.prototypes.weight[new], dim=0)
        if not self.old:
            variances = torch.stack([own.var(dim=0, correction=0).mean() for own in members.values()])
            self.radius.copy_(variances.mean().sqrt())


@full_precision
def group_entropies(logits: Tensor, old: int, temperature: float) -> list[Tensor]:
    """Measure how far the mean prediction is from uniform: between the two groups, and within each.

    Args:
        logits: The classifier's output, of shape `(N, K)`.
        old: The number of earlier classes, which come first.
        temperature: The number that the logits are divided by.

    Returns:
        Three scalars, each the log of a number of outcomes minus their entropy.
    """
    log_total = (logits / temperature).log_softmax(dim=1).logsumexp(dim=0)
    groups = [log_total[:old], log_total[old:]]
    between = torch.stack([group.logsumexp(dim=0) for group in groups])
    log_shares = [each.log_softmax(dim=0) for each in (between, *groups)]
    return [math.log(len(each)) + (each.exp() * each).sum() for each in log_shares]
