"""The base class of all components, and what a registered class must look like."""

import inspect
import re
from collections.abc import Iterable
from typing import Any, ClassVar, Literal

from gcdbench.core.errors import InputError
from gcdbench.core.settings import Settings

NAME = re.compile(r"\w[\w+-]*")
_RESERVED = ("version", "code")
"""The keys that a component's identity and its row hold besides its parameters."""

Read = Literal["class_token", "patch_inputs", "patch_outputs", "attention", "masks", "pixels"]
"""What a component needs from the network. The engine computes no more than the run's components read."""


class ComponentSpec(Settings):
    """A component's name with its parameters. Every component's `Params` class extends it.

    Attributes:
        name: The name under which the component is registered.
    """

    name: str


class Component:
    """The base of all components. The first line of a subclass's docstring describes it in listings."""

    kind: ClassVar[str]
    Params: ClassVar[type[ComponentSpec]] = ComponentSpec
    least_params: ClassVar[type[ComponentSpec]] = ComponentSpec
    """The class that every `Params` of this kind must extend, because the engine reads its fields."""
    title: ClassVar[str] = ""
    """The name that tables and figures show. It is not inherited, and the default is the registered name."""
    citation: ClassVar[str] = ""
    version: ClassVar[int] = 1
    """Part of every run's hash. Raise it when the same parameters and code would give another result."""

    @classmethod
    def description(cls) -> str:
        """Describes the component for `gcdbench list`.

        Returns:
            The first line of the class's docstring.
        """
        return (inspect.getdoc(cls) or "").partition("\n")[0]

    @classmethod
    def remark(cls, params: Any) -> str:
        """Gives the words that tables add to the component's name under some settings.

        Args:
            params: The validated `Params`.

        Returns:
            A few words, such as `not Eq. 10`, or an empty string.
        """
        return ""

    @classmethod
    def uses(cls) -> Iterable[tuple[str, str]]:
        """Names the components that this one brings into a run although the config does not name them.

        Returns:
            The kind and name of each, such as `("augmentation", "crop")`.
        """
        return ()


def with_article(kind: str) -> str:
    """Names a kind in a sentence, as "a method" or "an add-on"."""
    word = {"addon": "add-on", "ffn": "FFN"}.get(kind, kind)
    return f"an {word}" if word[0] in "aeF" else f"a {word}"


def require_well_formed(kind: str, name: object, component: Any) -> None:
    """Raises `InputError` unless the class can be registered under this kind and name."""
    if not (isinstance(name, str) and NAME.fullmatch(name)):
        raise InputError(f"{name!r} cannot name {with_article(kind)}. Use letters, digits and hyphens.")
    if not isinstance(component, type) or getattr(component, "kind", None) != kind:
        base = "FFN" if kind == "ffn" else kind.title()
        raise InputError(f"The {kind} '{name}' must be a class that extends gcdbench.extend.{base}.")
    assert issubclass(component, Component)
    if missing := sorted(getattr(component, "__abstractmethods__", ())):
        raise InputError(f"The {kind} '{name}' must define {' and '.join(missing)}.")
    if not (isinstance(component.Params, type) and issubclass(component.Params, component.least_params)):
        least = component.least_params.__name__
        raise InputError(f"The `Params` of the {kind} '{name}' must extend gcdbench.extend.{least}.")
    if reserved := [field for field in _RESERVED if field in component.Params.model_fields]:
        raise InputError(
            f"The {kind} '{name}' has a parameter '{reserved[0]}', which is reserved. Rename it."
        )
