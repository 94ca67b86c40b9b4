"""Hyperparameters that several methods share."""

from pydantic import Field

from gcdbench.core.registry import ComponentSpec


class ContrastiveParams(ComponentSpec):
    """The base of the `Params` of a method that trains a projection MLP with contrastive losses."""

    supervised_weight: float = Field(
        0.35, ge=0, le=1, description="Weight λ of the supervised losses; the unsupervised ones get 1 − λ."
    )
    supcon_temperature: float = Field(
        0.07, gt=0, description="Temperature of the supervised contrastive loss."
    )
    hidden_width: int = Field(2048, ge=1, description="Size of the projection MLP's two hidden layers.")
    projection_width: int = Field(256, ge=1, description="Output size of the projection MLP.")


class WideHeadParams(ContrastiveParams):
    """The hyperparameters of a method whose projection MLP is followed by DINO's weight-normalised layer."""

    output_width: int = Field(65_536, ge=1, description="Output size D of the weight-normalised DINO head.")
