"""The types and helpers that all checks share."""

import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from gcdbench.config.paths import Assignments, nest, prefix_of
from gcdbench.core import registry
from gcdbench.core.settings import validated
from gcdbench.engine import hardware

ON_THE_GPU = "on the GPU"
"""The name of the one check that needs a GPU. It is left out on a machine without one."""


@dataclass(frozen=True)
class CheckResult:
    """The result of one check of one component.

    Attributes:
        kind: The component's kind.
        name: The component's name.
        check: The name of the check, such as `save and resume`.
        state: `passed`, `failed` or `skipped`.
        message: What to change if the check failed, or why it was skipped.
    """

    kind: str
    name: str
    check: str
    state: Literal["passed", "failed", "skipped"]
    message: str = ""


@dataclass(frozen=True)
class Subject:
    """The component that is being checked.

    Attributes:
        kind: Its kind.
        name: Its name.
        settings: What the user gave with `--set`, by dotted key.
        folder: A temporary folder for the files of its runs.
    """

    kind: str
    name: str
    settings: Assignments
    folder: Path

    @property
    def component(self) -> Any:
        return registry.get(self.kind, self.name)

    def params(self, **defaults: Any) -> Any:
        """Validates its parameters. The user's settings override `defaults`."""
        prefix, own = prefix_of(self.kind, self.name), nest(self.settings)
        for section in prefix.split("."):
            own = own.get(section, {})
        return validated(self.component.Params, defaults | own | {"name": self.name}, prefix)

    def build(self, **defaults: Any) -> Any:
        return registry.build(self.kind, self.params(**defaults))


class Check(NamedTuple):
    """One part of a contract.

    Attributes:
        name: The name that the user sees.
        run: Raises `CheckFailedError` or `NotApplicableError`, or returns if the check passes.
        advice: Follows the message of any other error, which comes from the component's own code.
        advice_for: A pattern that such an error's type and text must contain for the advice to apply.
        blocks: Whether a failure skips the later checks, because they would fail for the same reason.
        applies: Tells whether the check is part of a component's contract at all.
    """

    name: str
    run: Callable[[Subject], None]
    advice: str = ""
    advice_for: str = ""
    blocks: bool = False
    applies: Callable[[Subject], bool] = lambda subject: True


class CheckFailedError(Exception):
    """Raised when a component breaks its contract. The message says what to change."""


class NotApplicableError(Exception):
    """Raised to skip a check. The message says why."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise CheckFailedError(message)


def gpu_check(run: Callable[[Subject], None]) -> Check:
    """Makes the check that calls `run` with the GPU as the device. All others run on the CPU, to be exact."""

    def on_the_gpu(subject: Subject) -> None:
        with hardware.using(1, gpu=1):
            run(subject)

    return Check(
        ON_THE_GPU,
        on_the_gpu,
        "Create tensors with `device=` that of your input, keep constant ones in buffers "
        "(self.register_buffer), and call .cpu() before .numpy().",
        "(?i)device|cuda",
    )


def describe(value: object) -> str:
    return f"shape {tuple(value.shape)}" if isinstance(value, torch.Tensor) else f"a {type(value).__name__}"


def differing(
    first: Mapping[str, torch.Tensor], second: Mapping[str, torch.Tensor], tolerance: float = 0
) -> list[str]:
    """Returns the names of the tensors whose relative difference is larger than `tolerance`."""

    def differs(a: torch.Tensor, b: torch.Tensor | None) -> bool:
        if b is None or a.shape != b.shape:
            return True
        a, b = a.double().nan_to_num(0, 0, 0), b.double().nan_to_num(0, 0, 0)
        return not (a - b).norm() <= tolerance * max(float(a.norm()), 0.01)

    return [name for name, value in first.items() if differs(value.detach(), second.get(name))]


@contextmanager
def in_another_process(number: int) -> Iterator[None]:
    """Imitates a new process, in which the global random generators start from another state."""
    python, numpy = random.getstate(), np.random.get_state()
    random.seed(number)
    np.random.seed(number)
    try:
        with hardware.torch_stream(number, "unseeded"):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
