from gcdbench.extend import SimGCD, register


@register("method", "simgcd-ours")
class Ours(SimGCD):
    """SimGCD without its supervised contrastive term."""

    def objective(self, z, logits, labels, epoch):
        terms = super().objective(z, logits, labels, epoch)
        del terms["supcon"]
        return terms
