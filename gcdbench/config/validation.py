"""The settings of the validation protocol, and a winning run's note of how it was chosen."""

from typing import Annotated

from pydantic import Field

from gcdbench.core.settings import NotInKey, Seed, Settings


class Validation(Settings):
    """How a smaller GCD problem is made from the labelled images alone."""

    hidden_classes: float = Field(
        0.5, gt=0, lt=1, description="Fraction of the known classes that are treated as novel."
    )
    hidden_labels: float = Field(
        0.5, gt=0, lt=1, description="Fraction of each remaining class's images whose labels are hidden."
    )
    split_seed: Seed = Field(0, description="Seed for drawing those classes and images.")
    epochs_scale: float = Field(
        1.0, gt=0, description="Multiplies the epochs, since a validation epoch has fewer steps."
    )


class Selection(Settings):
    """How `select` or `search` chose a winning run."""

    over: list[str]
    """The settings in which the candidates differed."""
    candidates: int
    """The number of candidates whose validation runs all finished."""
    protocol: Validation
    score: Annotated[float, NotInKey()]
    """The winner's mean accuracy on all classes in validation."""
    search: str | None = Field(None, exclude_if=lambda search: search is None)
    """For the winner of a search, its algorithm and scheduler in words."""
    search_key: Annotated[str | None, NotInKey()] = None
    """The name of that search's record."""
