"""The number of classes that a run works with, known and novel together."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from gcdbench.config.spec import RunSpec
from gcdbench.core.errors import InputError
from gcdbench.data.split import Visible
from gcdbench.engine.stage import Stage


class Count(Protocol):
    """A class count, whose value may be known only after some stages have run."""

    @property
    def origin(self) -> str:
        """Where the count comes from, in the words of the leaderboard."""

    @property
    def stages(self) -> Sequence[Stage]:
        """The stages that must be done before `value` is called."""

    def value(self) -> int: ...


@dataclass(frozen=True)
class FixedCount:
    """A `Count` that is the dataset's true one, or a number from the config."""

    count: int
    origin: str
    stages: Sequence[Stage] = ()

    @classmethod
    def of(cls, spec: RunSpec, data: Visible) -> "FixedCount":
        count, known, images = spec.num_classes, data.num_known, len(data.images)
        if not isinstance(count, int):
            if data.num_classes is None:
                raise InputError(
                    "num_classes: the unlabelled images have no true class, so no count is given. "
                    "Set it to a number, or to `estimate`."
                )
            return cls(data.num_classes, "given")
        if count < known:
            raise InputError(
                f"num_classes: {count} is fewer than the {known} known classes, which it includes. "
                f"The nearest valid value is {known}."
            )
        if count > images:
            raise InputError(
                f"num_classes: there are only {images} images. The nearest valid value is {images}."
            )
        return cls(count, "set")

    def value(self) -> int:
        return self.count
