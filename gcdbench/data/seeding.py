"""Makes augmentations repeatable, whichever random generator they draw from.

Views are made on several threads, and on a GPU while the model trains, so simply seeding the global
generators would let the threads take each other's numbers. This module imports torch: import it only inside
a function.
"""

import random as python_random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

_FUNCTIONS = "rand randn randint randperm normal bernoulli multinomial poisson binomial"
_DISTRIBUTIONS = "_standard_gamma _sample_dirichlet"
_METHODS = "uniform_ normal_ random_ bernoulli bernoulli_ multinomial exponential_ log_normal_ cauchy_"
_SAMPLERS: dict[Any, Callable[..., Any]] = {
    **{(each := getattr(torch, name)): each for name in f"{_FUNCTIONS} {_DISTRIBUTIONS}".split()},
    **{(each := getattr(torch.Tensor, name)): each for name in _METHODS.split()},
    # In torch 2.9 these two take no generator.
    torch.rand_like: lambda x, generator, **more: torch.empty_like(x, **more).uniform_(generator=generator),
    torch.randn_like: lambda x, generator, **more: torch.empty_like(x, **more).normal_(generator=generator),
}


class PrivateTorchGenerator(TorchFunctionMode):
    """A context in which this thread's torch calls draw from a seeded generator, not from the global one."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        options = dict(kwargs or {})
        if func in _SAMPLERS and options.get("generator") is None:
            return _SAMPLERS[func](*args, **options | {"generator": self._generator})
        return func(*args, **options)


def seed_global_generators(seed: int) -> None:
    """Seeds Python's and NumPy's global generators, which all threads share."""
    python_random.seed(seed)
    np.random.seed(divmod(seed, 2**32))


@contextmanager
def global_generators_restored() -> Iterator[Callable[[], bool]]:
    """Restores Python's and NumPy's global generators at the end. Yields a test of whether they were used."""

    def states() -> tuple[Any, ...]:
        name, keys, *position = np.random.get_state()
        return python_random.getstate(), (name, np.asarray(keys).tolist(), *position)

    before = states()
    try:
        yield lambda: states() != before
    finally:
        if states() != before:
            python_random.setstate(before[0])
            np.random.set_state(before[1])
