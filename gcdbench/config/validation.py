"""The settings of the validation protocol, and a winning run's note of how it was chosen."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from gcdbench.core.settings import NotInKey, Seed, Settings, problem


def _check_scale(scale: Any) -> Any:
    if scale != "auto" and not (type(scale) in (int, float) and scale > 0):
        raise problem(f"expected 'auto' or a number above 0, got {scale!r}.")
    return scale


class Validation(Settings):
    """How a smaller GCD problem is made from the labelled images alone."""

    hidden_classes: float = Field(
        0.5, gt=0, lt=1, description="Fraction of the known classes that are treated as novel."
    )
    hidden_labels: float = Field(
        0.5, gt=0, lt=1, description="Fraction of each remaining class's images whose labels are hidden."
    )
    split_seed: Seed = Field(0, description="Seed for drawing those classes and images.")
    epochs_scale: Annotated[float | Literal["auto"], BeforeValidator(_check_scale)] = Field(
        "auto",
        description="Multiplies the epochs and warm-ups. `auto` gives as many steps as on the whole split.",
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
    search: str | None = None
    """For the winner of a search, its algorithm and scheduler in words."""
    search_key: Annotated[str | None, NotInKey()] = None
    """The name of that search's record."""
