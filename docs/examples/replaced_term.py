import torch.nn.functional as F

from gcdbench import losses
from gcdbench.extend import Addon, Field, Term, register


@register("addon", "sharp-targets")
class SharpTargets(Addon):
    """Replaces the term `distillation` of any SimGCD-like method by one with sharper targets."""

    class Params(Addon.Params):
        temperature: float = Field(0.02, gt=0, description="Softmax temperature of the targets.")

    def change_terms(self, terms, encoded, outputs, batch):
        weight, logits = terms["distillation"].weight, outputs["logits"].float()
        targets = (losses.other_view(logits).detach() / self.params.temperature).softmax(dim=1)
        return terms | {"distillation": Term(weight, F.cross_entropy(logits / 0.1, targets))}
