"""What a process keeps from one task to the next: token banks on the GPU, and resized images."""

from collections.abc import Iterable
from typing import Any

from gcdbench.engine import hardware

_on_the_card: dict[str, Any] = {}
_on_the_host: dict[str, Any] = {}
_wanted: set[str] = set()


def start_task(keys: Iterable[str]) -> None:
    """Notes what the next task reads. Anything else goes as soon as its room is needed."""
    _wanted.clear()
    _wanted.update(keys)
    make_room(1)  # this task's step may be larger than the last one's


def get(key: str) -> Any:
    """Returns what is kept under a key, or None."""
    return _on_the_card.get(key, _on_the_host.get(key))


def keep(key: str, value: Any, *, on_the_card: bool) -> None:
    (_on_the_card if on_the_card else _on_the_host)[key] = value
    _wanted.add(key)


def make_room(size: int) -> bool:
    """Frees what only earlier tasks read until the card has `size` bytes to spare. Returns whether it has."""
    unwanted = [key for key in _on_the_card if key not in _wanted]
    while not (fits := size <= hardware.room_on_the_card()) and unwanted:
        del _on_the_card[unwanted.pop(0)]
    return fits


def make_room_on_the_host() -> None:
    """Frees what only earlier tasks read from main memory and from temporary files."""
    for key in _on_the_host.keys() - _wanted:
        del _on_the_host[key]


def release() -> bool:
    """Frees everything, and returns whether anything was on the card."""
    was_on_the_card = bool(_on_the_card)
    _on_the_card.clear()
    _on_the_host.clear()
    return was_on_the_card
