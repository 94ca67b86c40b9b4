"""Starts a model from the weights of another method's finished run."""

from collections import defaultdict
from collections.abc import Mapping

from torch import Tensor

from gcdbench.core.errors import InputError

_BLOCKS = "tail"
_WORDS_OF_A_PART = {"method": 2, "addons": 3}


class Inheritance:
    """Hands out a parent's weights in parts: the trained blocks, and each head of the method or of an add-on.

    A part is taken whole or not at all.

    Args:
        weights: The parent's, as `Model.state` names them.
    """

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self._parts: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
        for name, value in weights.items():
            words = name.split(".")
            self._parts[".".join(words[: _WORDS_OF_A_PART.get(words[0], 1)])][name] = value
        self._taken: set[str] = set()

    def copy_into(self, state: Mapping[str, Tensor]) -> None:
        """Overwrites the tensors of each part that has the same names and shapes in `state`."""
        for part, weights in self._parts.items():
            if not _misfits(weights, state):
                self._taken.add(part)
                for name, value in weights.items():
                    state[name].copy_(value)

    def require_blocks(self, state: Mapping[str, Tensor]) -> None:
        """Refuses a parent whose trained blocks have found no place. `state` is the finished model's."""
        if _BLOCKS not in self._taken:
            raise InputError(
                f"method.parent: the parent's trained blocks do not fit this run's, as its "
                f"{_misfits(self._parts[_BLOCKS], state)[0]} has no place of that name and shape. Give both "
                "runs the same modules in their blocks, as an add-on does."
            )

    def parts(self) -> dict[str, bool]:
        """Whether each part was taken, by a name such as `blocks` or `method.prototypes`."""
        return {"blocks" if part == _BLOCKS else part: part in self._taken for part in sorted(self._parts)}


def describe(parts: Mapping[str, bool]) -> str:
    """Says in words what `Inheritance.parts` returned."""
    taken, left = (", ".join(name for name in parts if parts[name] == kind) for kind in (True, False))
    return f"Taken from the parent: {taken}." + (f" Not taken, as nothing here fits: {left}." if left else "")


def _misfits(weights: Mapping[str, Tensor], state: Mapping[str, Tensor]) -> list[str]:
    return [name for name, value in weights.items() if name not in state or state[name].shape != value.shape]
