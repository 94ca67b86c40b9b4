"""The settings of the validation protocol, and what a run keeps of how it was chosen."""

from typing import Annotated

from pydantic import Field

from gcdbench.core.settings import NotInKey, Seed, Settings


class Validation(Settings):
    hidden_classes: float = Field(
        0.5, gt=0, lt=1, description="share of the known classes that play novel ones"
    )
    hidden_labels: float = Field(
        0.5, gt=0, lt=1, description="share of each other class that loses its label"
    )
    split_seed: Seed = Field(0, description="seed of both draws")
    epochs_scale: float = Field(1.0, gt=0, description="multiplies the epochs, which have fewer steps here")


class Selection(Settings):
    over: list[str]
    """The settings in which the candidates differed."""
    candidates: int
    """Those whose validation finished."""
    protocol: Validation
    score: Annotated[float, NotInKey()]
    """The winner's mean All in validation."""
