"""Carries the caller's Tune callbacks to the driver and their state back, over the pipe between the two."""

import base64
import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import cloudpickle

from gcdbench.core.errors import InputError


def require_portable(callbacks: Sequence[Any]) -> None:
    """Refuses anything that is not a Tune callback, or cannot be pickled."""
    for callback in callbacks:
        from ray.tune import Callback

        name = getattr(callback, "__name__", type(callback).__name__)
        if not isinstance(callback, Callback):
            raise InputError(f"callbacks: {name} is no instance of ray.tune.Callback. Give one.")
        try:
            pack([callback])
        except Exception as error:  # whatever its attributes raise
            raise InputError(
                f"callbacks: {name} cannot be sent to Tune's process ({error}). Open files and clients in "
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
