"""Maps the names that users type to components."""

import importlib
import inspect
import pkgutil
from collections.abc import Callable
from functools import cache
from typing import Any, ClassVar, Literal, TypeVar

from gcdbench.errors import InputError, suggest
from gcdbench.settings import Settings

# Every module of a kind's package is imported on first use, so a new component is one new file.
_PACKAGES = {
    "dataset": "gcdbench.data.datasets",
    "backbone": "gcdbench.components.backbones",
    "method": "gcdbench.methods",
    "ffn": "gcdbench.components.ffn",
    "evaluator": "gcdbench.components.evaluators",
    "estimator": "gcdbench.components.estimators",
    "augmentation": "gcdbench.data.augmentations",
}
KINDS = tuple(_PACKAGES)

Read = Literal["class_token", "patch_inputs", "patch_outputs", "attention", "masks", "pixels"]
"""What a method or an FFN needs from the network. The engine computes no more than that."""


class ComponentSpec(Settings):
    """A component's name with its parameters."""

    name: str


class Component:
    """The first line of a component's docstring is its description."""

    Params: ClassVar[type[ComponentSpec]] = ComponentSpec
    citation: ClassVar[str] = ""
    version: ClassVar[int] = 1
    """Part of every key. Raise it when the same parameters would give another result."""

    @classmethod
    def description(cls) -> str:
        return (inspect.getdoc(cls) or "").partition("\n")[0]


_components: dict[str, dict[str, Any]] = {kind: {} for kind in KINDS}
_C = TypeVar("_C", bound=type[Component])


def register(kind: str, name: str) -> Callable[[_C], _C]:
    def add(component: _C) -> _C:
        components = _components[kind_named(kind)]
        if taken := components.get(name):
            raise InputError(f"The {kind} '{name}' is already registered by {taken.__module__}. Rename one.")
        components[name] = component
        return component

    return add


def names(kind: str) -> list[str]:
    _import_built_ins(kind)
    return sorted(_components[kind])


def get(kind: str, name: object) -> Any:
    """The class registered under a name."""
    _import_built_ins(kind)
    if not isinstance(name, str) or name not in _components[kind]:
        raise InputError(f"{kind}.name: there is no {kind} {name!r}. {suggest(name, names(kind))}")
    return _components[kind][name]


def build(kind: str, spec: ComponentSpec, *arguments: Any) -> Any:
    return get(kind, spec.name)(spec, *arguments)


def identity(kind: str, spec: ComponentSpec) -> dict[str, Any]:
    """All that a key holds of one component."""
    return spec.identity() | {"version": get(kind, spec.name).version}


def kind_named(word: str) -> str:
    """A kind from its name, singular or plural."""
    if (kind := word.lower().removesuffix("s")) not in KINDS:
        raise InputError(f"There is no kind of component {word!r}. {suggest(word, KINDS)}")
    return kind


@cache
def _import_built_ins(kind: str) -> None:
    package = importlib.import_module(_PACKAGES[kind])
    for module in pkgutil.iter_modules(package.__path__):
        importlib.import_module(f"{package.__name__}.{module.name}")
