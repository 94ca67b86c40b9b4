"""The loss terms that an add-on may change. A change to a term that the method lacks is refused."""

from collections.abc import Mapping
from typing import Any, NoReturn

from gcdbench.components.hooks import Term
from gcdbench.core.errors import TrainingError, suggest


class MissingTermError(TrainingError):
    """Raised when an add-on changes a loss term that the run's method does not have."""

    term: str


class Terms(dict[str, Term]):
    """A copy of the method's terms for one add-on's `change_terms`, which explains a wrong name."""

    def __init__(self, terms: Mapping[str, Term], addon: str) -> None:
        super().__init__(terms)
        self._addon, self._names = addon, list(terms)

    def __missing__(self, name: str) -> NoReturn:
        error = MissingTermError(
            f"The add-on '{self._addon}' changes the term '{name}', which the method does not have. "
            f"{suggest(name, self._names)} A new term belongs in the add-on's loss()."
        )
        error.term = name
        raise error

    def __delitem__(self, name: str) -> None:
        self.pop(name)

    def pop(self, name: str, *default: Any) -> Any:
        return super().pop(name, *default) if default or name in self else self.__missing__(name)

    def checked(self, changed: object) -> dict[str, Term]:
        """Returns what the hook returned, if those are some of the terms that it was given."""
        if not isinstance(changed, Mapping):
            raise TrainingError(
                f"change_terms() of the add-on '{self._addon}' returned a {type(changed).__name__}. Return "
                "the terms, as {name: Term(weight, value)}."
            )
        for name in changed:
            if name not in self._names:
                self.__missing__(name)
        return dict(changed)
