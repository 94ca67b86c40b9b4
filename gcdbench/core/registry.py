"""Maps the names that users type to component classes."""

import importlib
import pkgutil
import sys
import warnings
from collections.abc import Callable, Iterable
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, TypeVar

from gcdbench.core.code import PackageCode
from gcdbench.core.component import Component as Component
from gcdbench.core.component import ComponentSpec as ComponentSpec
from gcdbench.core.component import Read as Read
from gcdbench.core.component import require_well_formed
from gcdbench.core.errors import DuplicateError, InputError, PluginWarning, suggest
from gcdbench.core.plugins.digests import plugin_code, plugin_digest
from gcdbench.core.plugins.failures import blame as blame
from gcdbench.core.plugins.failures import breakage as breakage
from gcdbench.core.plugins.failures import importing
from gcdbench.core.plugins.modules import package_of, snapshot
from gcdbench.core.plugins.state import Key, Plugin, state
from gcdbench.core.plugins.state import isolated as isolated

ENTRY_POINTS = "gcdbench.plugins"

# Every module of a kind's package is imported on first use, so a new component is one new file.
_PACKAGES = {
    "dataset": "gcdbench.data.datasets",
    "backbone": "gcdbench.components.backbones",
    "method": "gcdbench.methods",
    "ffn": "gcdbench.components.ffn",
    "evaluator": "gcdbench.components.evaluators",
    "estimator": "gcdbench.components.estimators",
    "augmentation": "gcdbench.data.augmentations",
    "addon": "gcdbench.components.addons",
}
ALL_KINDS = tuple(_PACKAGES)
KINDS = tuple(kind for kind in ALL_KINDS if kind != "addon")
"""The kinds of which a run has exactly one component. It can have any number of add-ons."""

package_code = PackageCode(Path(__file__).parents[1])
"""Read before any component is imported, since a later edit changes no code in memory."""
_built_ins: dict[Key, Any] = {}
_C = TypeVar("_C", bound=type[Component])


def register(kind: str, name: str) -> Callable[[_C], _C]:
    """Makes a class decorator that registers a component under the name that configs will use.

    Args:
        kind: One of `method`, `addon`, `ffn`, `evaluator`, `estimator`, `augmentation`, `dataset` and
            `backbone`. The class must extend that kind's base class in `gcdbench.extend`.
        name: Letters, digits and hyphens. It must not be taken by another component of the kind.

    Returns:
        The decorator, which returns the class unchanged.

    Examples:
        >>> from gcdbench.extend import SimGCD, register
        >>> @register("method", "my-simgcd")
        ... class MySimGCD(SimGCD):
        ...     '''SimGCD under another name.'''
        >>> MySimGCD.description()
        'SimGCD under another name.'
    """
    kind, caller = kind_named(kind), sys._getframe(1)
    module = caller.f_globals.get("__name__", "__main__")
    place, execution = f"{caller.f_code.co_filename}, line {caller.f_lineno}", _execution(caller)
    # A doctest runs under the name of one of our modules, but not from its file.
    is_built_in = package_of(module) == "gcdbench" and not place.startswith("<")

    def add(component: _C) -> _C:
        new = Plugin(component, module, place, execution)
        if is_built_in:
            _require_free(kind, name, new)
            _built_ins[kind, name] = component
        elif not state.in_trial:
            _import_built_ins(kind)
            require_well_formed(kind, name, component)
            _require_free(kind, name, new)
            snapshot([module], [package_of(module)])  # reads its files before they can be edited
            state.plugins[kind, name] = new
        return component

    return add


def treat_as_built_in(kind: str, name: str) -> None:
    """Keeps a registered plugin's code out of all hashes, as a test suite's own components need."""
    _built_ins[kind, name] = state.plugins.pop((kind, name)).component


def remove(kind: str, name: str) -> None:
    if not state.plugins.pop((kind, name), None):
        del _built_ins[kind, name]


def names(kind: str) -> list[str]:
    """Returns the sorted names of all components of a kind."""
    _import_built_ins(kind)
    return sorted(name for its_kind, name in (*_built_ins, *plugins()) if its_kind == kind)


def get(kind: str, name: object) -> Any:
    """Returns the class that is registered under a name, or raises `InputError` with the choices."""
    _import_built_ins(kind)
    _load_entry_points()
    if isinstance(name, str):
        if (kind, name) in state.conflicts:
            raise InputError(state.conflicts[kind, name])
        if plugin := state.plugins.get((kind, name)):
            return plugin.component
        if (kind, name) in _built_ins:
            return _built_ins[kind, name]
    missing = "addons: there is no add-on" if kind == "addon" else f"{kind}.name: there is no {kind}"
    raise InputError(f"{missing} {name!r}. {suggest(name, names(kind))}{breakage()}")


def build(kind: str, spec: ComponentSpec, *arguments: Any) -> Any:
    """Creates a component from its parameters and whatever else its kind's constructor takes."""
    return get(kind, spec.name)(spec, *arguments)


def identity(kind: str, spec: ComponentSpec) -> dict[str, Any]:
    """Returns what a component adds to a run's settings: its parameters, its files and its version."""
    values = spec.identity() | {"version": get(kind, spec.name).version}
    if kind != "dataset":  # a dataset's images and labels are hashed once they are read
        values |= spec.file_digests(skip=["weights"] if kind == "backbone" else [])  # and so are weights
    return values


def code_of(modules: Iterable[str], components: Iterable[Key] = ()) -> dict[str, str]:
    """Returns the digests of all the code that some modules and components run.

    Each module of gcdbench is under its dotted name, and each plugin under `KIND NAME`.
    """
    names, of_plugins, pending = set(modules), {}, list(components)
    while pending:
        component = get(*(key := pending.pop()))
        names |= {base.__module__ for base in component.__mro__}
        if key in state.plugins:
            names |= plugin_code(key).imports
            of_plugins[" ".join(key)] = plugin_digest(key)
        pending += component.uses()
    return of_plugins | package_code.digests(names)


def plugins() -> dict[Key, Plugin]:
    """Returns the components that were registered from outside the package, by kind and name."""
    _load_entry_points()
    return {key: plugin for key, plugin in state.plugins.items() if key not in state.conflicts}


def kind_named(word: str) -> str:
    """Returns the kind that a word names, in the singular or the plural."""
    if (kind := word.lower().replace("-", "").removesuffix("s")) not in ALL_KINDS:
        raise InputError(f"There is no kind of component {word!r}. {suggest(word, ALL_KINDS)}")
    return kind


@cache
def _import_built_ins(kind: str) -> None:
    package = importlib.import_module(_PACKAGES[kind])
    for module in pkgutil.iter_modules(package.__path__):
        importlib.import_module(f"{package.__name__}.{module.name}")


def _load_entry_points() -> None:
    if state.entry_points_loaded or state.in_trial:
        return
    state.entry_points_loaded = True
    for entry in sorted(entry_points(group=ENTRY_POINTS), key=lambda entry: entry.value):
        try:
            with importing(entry.value, entry.module):
                entry.load()
        except DuplicateError as error:  # which must not stop the commands that need neither component
            state.broken[entry.value] = str(error)
            if error.key in state.plugins:
                state.conflicts[error.key] = str(error)
            warnings.warn(f"a plugin failed to load. {error}", PluginWarning, stacklevel=1)


def _execution(frame: FrameType) -> CodeType:
    while frame.f_code.co_name != "<module>" and frame.f_back:
        frame = frame.f_back
    return frame.f_code


def _require_free(kind: str, name: str, new: Plugin) -> None:
    """Refuses a name that is taken, unless the same file or cell is run again and redefines its class."""
    if old := state.plugins.get((kind, name)):
        same_class = (old.module, old.component.__qualname__) == (new.module, new.component.__qualname__)
        by = "" if same_class and old.execution is not new.execution else old.place
    else:
        by = _built_ins[kind, name].__module__ if (kind, name) in _built_ins else ""
    if by:
        raise DuplicateError(
            f"{new.place}: the {kind} '{name}' is already registered by {by}. Rename one.", (kind, name)
        )
