"""What a check is, and what comes of one."""

import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from gcdbench.config.paths import Assignments, nest
from gcdbench.config.recipes import component_spec
from gcdbench.core import registry
from gcdbench.engine import hardware


@dataclass(frozen=True)
class CheckResult:
    kind: str
    name: str
    check: str
    state: Literal["passed", "failed", "skipped"]
    message: str = ""
    """What to change, or why it was skipped."""


@dataclass(frozen=True)
class Subject:
    kind: str
    name: str
    settings: Assignments
    """The user's, by dotted key."""
    folder: Path
    """For scratch files."""

    @property
    def component(self) -> Any:
        return registry.get(self.kind, self.name)

    def params(self, **defaults: Any) -> Any:
        return component_spec(
            self.kind, defaults | nest(self.settings).get(self.kind, {}) | {"name": self.name}
        )

    def build(self, **defaults: Any) -> Any:
        return registry.build(self.kind, self.params(**defaults))


class Check(NamedTuple):
    name: str
    run: Callable[[Subject], None]
    advice: str = "Mend that line."
    """For an error in the component's own code."""
    blocks: bool = False
    """Whether its failure would make the later checks fail for no reason of their own."""


class BreachError(Exception):
    """Its message says what to change."""


class NotApplicableError(Exception):
    pass


def require(condition: object, message: str) -> None:
    if not condition:
        raise BreachError(message)


def describe(value: object) -> str:
    return f"shape {tuple(value.shape)}" if isinstance(value, torch.Tensor) else f"a {type(value).__name__}"


def differing(
    first: Mapping[str, torch.Tensor], second: Mapping[str, torch.Tensor], tolerance: float = 0
) -> list[str]:
    """The names whose values differ by more than a share of their size."""

    def differs(a: torch.Tensor, b: torch.Tensor | None) -> bool:
        if b is None or a.shape != b.shape:
            return True
        a, b = a.double().nan_to_num(0, 0, 0), b.double().nan_to_num(0, 0, 0)
        return not (a - b).norm() <= tolerance * max(float(a.norm()), 0.01)

    return [name for name, value in first.items() if differs(value.detach(), second.get(name))]


@contextmanager
def in_another_process(number: int) -> Iterator[None]:
    """With the global generators as different from one `number` to the next as they would be there."""
    python, numpy = random.getstate(), np.random.get_state()
    random.seed(number)
    np.random.seed(number)
    try:
        with hardware.torch_stream(number, "unseeded"):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
