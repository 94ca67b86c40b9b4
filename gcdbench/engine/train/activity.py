"""Notices the parts of a method that never take part in training, which would otherwise fail silently."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from gcdbench.methods.base import Term

_NAMES_SHOWN = 4


class Activity:
    """Tracks which loss terms have been non-zero, and which weights have had a gradient.

    Args:
        weights: The trainable weights by name.
    """

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self._names = {weight: name for name, weight in weights.items()}
        self._term_was_active: dict[str, Tensor | bool] = {}
        self._weight_had_gradient: dict[str, bool] = {}
        self._addon_changed_terms: dict[str, bool] = {}

    def record(self, terms: Mapping[str, Term], weights: Iterable[Tensor]) -> None:
        """Takes a step's loss terms and the weights that it trains, after the backward pass."""
        for name, term in terms.items():
            if term.weight:
                # Reading it would make a GPU wait, and a replayed step can only change it in place.
                if not isinstance(before := self._term_was_active.get(name, False), Tensor):
                    before = self._term_was_active[name] = torch.full((), before, device=term.value.device)
                before.logical_or_((term.value != 0).to(before.device))
        for weight in weights:
            if (name := self._names.get(weight, "")) and not self._weight_had_gradient.get(name):
                self._weight_had_gradient[name] = weight.grad is not None

    def record_change(self, addon: str, before: Mapping[str, Term], after: Mapping[str, Term]) -> None:
        """Takes the method's terms before and after an add-on's `change_terms`."""
        has_changed = any(after.get(name) is not term for name, term in before.items())
        self._addon_changed_terms[addon] = has_changed or self._addon_changed_terms.get(addon, False)

    def state(self) -> dict[str, Any]:
        reached = {name: bool(active) for name, active in self._term_was_active.items()}
        return {
            "reached": reached,
            "gradients": self._weight_had_gradient,
            "changes": self._addon_changed_terms,
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        self._term_was_active, self._weight_had_gradient = state["reached"], state["gradients"]
        self._addon_changed_terms = state["changes"]

    def idle_terms(self) -> list[str]:
        """The loss terms that have been 0 at every step so far."""
        return [name for name, active in self._term_was_active.items() if not active]

    def idle_changes(self) -> list[str]:
        """The add-ons whose `change_terms` has so far left every term as it was."""
        return [name for name, has_changed in self._addon_changed_terms.items() if not has_changed]

    def missing_gradients(self) -> str:
        """A message about the weights that have had no gradient so far, or an empty string."""
        if not (names := [name for name, had in self._weight_had_gradient.items() if not had]):
            return ""
        more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        return (
            f"These trainable weights got no gradient: {', '.join(names[:_NAMES_SHOWN])}{more}. Probably no "
            "loss term uses their module, or its output is detached or computed under no_grad. Freeze them "
            "if that is intended."
        )
