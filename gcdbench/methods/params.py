"""Parameters that several methods share."""

from pydantic import Field

from gcdbench.core.registry import ComponentSpec


class ContrastiveParams(ComponentSpec):
    supervised_weight: float = Field(0.35, ge=0, le=1, description="lambda")
    supcon_temperature: float = Field(0.07, gt=0, description="of the supervised contrastive loss")
    hidden_width: int = Field(2048, ge=1, description="of the projector")
    projection_width: int = Field(256, ge=1, description="of the projector's output")


class WideHeadParams(ContrastiveParams):
    output_width: int = Field(65_536, ge=1, description="D: of the unit-row layer after the projector")
