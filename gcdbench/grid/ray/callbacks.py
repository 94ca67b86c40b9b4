"""Carries the caller's Tune objects to the driver and callbacks' state back, over the pipe between them."""

import base64
import json
from collections.abc import Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any

import cloudpickle

from gcdbench.core.errors import InputError


def require_portable(callbacks: Sequence[Any], searcher: Any = None, scheduler: Any = None) -> None:
    """Refuses anything that is not of Tune's class for its argument, or cannot be pickled."""
    given = [("callbacks", "Callback", each) for each in callbacks]
    given += [("searcher", "search.Searcher", searcher)] * (searcher is not None)
    given += [("scheduler", "schedulers.TrialScheduler", scheduler)] * (scheduler is not None)
    for argument, base, each in given:
        from ray import tune

        name = getattr(each, "__name__", type(each).__name__)
        if not isinstance(each, attrgetter(base)(tune)):
            raise InputError(f"{argument}: {name} is no instance of ray.tune.{base}. Give one.")
        try:
            pack([each])
        except Exception as error:  # whatever its attributes raise
            raise InputError(
                f"{argument}: {name} cannot be sent to Tune's process ({error}). Open files and clients in "
                "its setup(), not before."
            ) from None


def pack(objects: Sequence[Any]) -> list[str]:
    return [base64.b64encode(cloudpickle.dumps(each)).decode() for each in objects]


def unpack(texts: Sequence[str]) -> list[Any]:
    return [cloudpickle.loads(base64.b64decode(text)) for text in texts]


def plain_state(callback: Any) -> dict[str, Any]:
    """Returns the attributes that JSON can hold. Clients and actors would not work outside the driver."""
    state = {}
    for name, value in vars(callback).items():
        with suppress(TypeError, ValueError):
            json.dumps(value)
            state[name] = value
    return state


def update(callbacks: Sequence[Any], states: Sequence[str]) -> None:
    for callback, state in zip(callbacks, unpack(states), strict=True):
        vars(callback).update(state)
