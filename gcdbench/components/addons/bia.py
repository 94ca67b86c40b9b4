"""BIA: a loss term that spreads the features of a batch over more directions."""

from collections.abc import Mapping
from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from gcdbench.components.addons.base import Addon
from gcdbench.components.hooks import Batch, Term
from gcdbench.components.network.tail import Encoded
from gcdbench.components.precision import full_precision
from gcdbench.core.errors import InputError
from gcdbench.core.papers import Paper
from gcdbench.core.registry import ComponentSpec, register


@register("addon", "bia")
class BIA(Addon):
    """Raises the nuclear norm of the unlabelled images' normalised features.

    Tang et al., ICLR 2026. The authors released no program, so this follows the formula in their README.

        loss = the method's loss + weight · isotropy

    `isotropy` is minus the sum of the singular values of the matrix that has those features as its rows.
    """

    title = "BIA"
    citation = "Tang et al., BIA, ICLR 2026"

    class Params(ComponentSpec):
        weight: float = Field(
            0.004, ge=0, description="Weight of the term, which is a sum and so grows with the batch size."
        )
        rows: Literal["unlabelled", "all"] = Field(
            "unlabelled", description="The images of a batch that take part, each with all its views."
        )
        embedding: str = Field(
            "features",
            description="What the term is applied to: the backbone's `features`, or another of the method's "
            "outputs, such as CMS's `projections`.",
        )

    params: Params

    @classmethod
    def paper(cls, dataset: str, backbone: str, method: str) -> Paper:
        """The authors' README gives one weight, and leaves open what the term is applied to."""
        weight = [] if (dataset, method) == ("cub", "simgcd") else ["addons.bia.weight"]
        return Paper(unknown=[*weight, "addons.bia.rows", "addons.bia.embedding"])

    def loss(self, encoded: Encoded, outputs: Mapping[str, Tensor], batch: Batch) -> Mapping[str, Term]:
        """Computes the term `isotropy`, which is 0 if no row takes part."""
        name = self.params.embedding
        if name != "features" and name not in outputs:
            raise InputError(
                f"addons.bia.embedding: the method gives no '{name}'. Choices: {', '.join(outputs)}."
            )
        rows = encoded.features if name == "features" else outputs[name]
        if self.params.rows == "unlabelled":
            rows = rows * (batch.labels < 0)[:, None]  # A row of zeros adds no singular value.
        return {"isotropy": Term(self.params.weight, -nuclear_norm(rows))}


@full_precision
def nuclear_norm(rows: Tensor) -> Tensor:
    """Sums the singular values of a matrix `(N, D)`, after scaling its rows to unit length."""
    values = torch.linalg.svdvals(F.normalize(rows, dim=1))
    # A repeated row gives a singular value of 0, whose gradient would point wherever rounding sends it.
    rounding_error = torch.finfo(values.dtype).eps * max(rows.shape) * values[:1]
    return (values * (values > rounding_error)).sum()
