"""Maps the names that users type to components."""

import importlib
import inspect
import pkgutil
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib.metadata import entry_points
from types import CodeType, FrameType
from typing import Any, ClassVar, Literal, TypeVar

from gcdbench.core.errors import DuplicateError, InputError, PluginWarning, first_few, suggest
from gcdbench.core.keys import key_of
from gcdbench.core.plugins.modules import culprit, package_of, snapshot
from gcdbench.core.plugins.objects import Code, code_of
from gcdbench.core.settings import Settings

ENTRY_POINTS = "gcdbench.plugins"
NAME = re.compile(r"\w[\w+-]*")
_RESERVED = ("version", "code")
"""What `identity` adds to a component's parameters."""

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

Read = Literal["class_token", "patch_inputs", "patch_outputs", "attention", "masks", "pixels"]
"""What a method or an FFN needs from the network. The engine computes no more than that."""


class ComponentSpec(Settings):
    """A component's name with its parameters."""

    name: str


class Component:
    """The first line of a component's docstring is its description."""

    kind: ClassVar[str]
    Params: ClassVar[type[ComponentSpec]] = ComponentSpec
    least_params: ClassVar[type[ComponentSpec]] = ComponentSpec
    """What the engine needs every `Params` of this kind to extend."""
    citation: ClassVar[str] = ""
    version: ClassVar[int] = 1
    """Part of every key. Raise it when the same parameters would give another result."""

    @classmethod
    def description(cls) -> str:
        return (inspect.getdoc(cls) or "").partition("\n")[0]

    @classmethod
    def uses(cls) -> Iterable[tuple[str, str]]:
        """The kind and name of any component that it brings into a run without the spec's naming it."""
        return ()


@dataclass
class Plugin:
    """Where a component from outside the package was registered."""

    module: str
    place: str
    execution: CodeType | None = None
    """The run of a file or of a notebook's cell. A later one may define the component again."""
    code: Code | None = None


_components: dict[str, dict[str, Any]] = {kind: {} for kind in ALL_KINDS}
_plugins: dict[tuple[str, str], Plugin] = {}
_contested: dict[tuple[str, str], str] = {}
broken: dict[str, str] = {}
"""Why each plugin that failed to load did."""
_installed_are_loaded = _only_adopts = False
_C = TypeVar("_C", bound=type[Component])


def register(kind: str, name: str) -> Callable[[_C], _C]:
    """A class decorator that gives a component the name that configs use."""
    kind, caller = kind_named(kind), sys._getframe(1)
    place = f"{caller.f_code.co_filename}, line {caller.f_lineno}"
    new = Plugin(caller.f_globals.get("__name__", "__main__"), place, _execution(caller))

    def add(component: _C) -> _C:
        if package_of(new.module) != "gcdbench":
            if _only_adopts:
                return component
            _import_built_ins(kind)
            _require_well_formed(kind, name, component)
            _require_free(kind, name, component, new)
            snapshot([new.module], [package_of(new.module)])  # reads its files before they can be edited
            _plugins[kind, name] = new
        else:
            _require_free(kind, name, component, new)
        _components[kind][name] = component
        return component

    return add


def names(kind: str) -> list[str]:
    _import_built_ins(kind)
    _load_installed()
    return sorted(name for name in _components[kind] if (kind, name) not in _contested)


def get(kind: str, name: object) -> Any:
    """The class registered under a name."""
    _import_built_ins(kind)
    _load_installed()
    if not isinstance(name, str) or name not in _components[kind]:
        raise InputError(
            f"{kind}.name: there is no {kind} {name!r}. {suggest(name, names(kind))}{breakage()}"
        )
    if (kind, name) in _contested:
        raise InputError(_contested[kind, name])
    return _components[kind][name]


def breakage() -> str:
    """To follow a complaint that a name is unknown."""
    return f"\nIt may be in a plugin that failed to load:\n{first_few(broken.values())}" if broken else ""


def build(kind: str, spec: ComponentSpec, *arguments: Any) -> Any:
    return get(kind, spec.name)(spec, *arguments)


def identity(kind: str, spec: ComponentSpec) -> dict[str, Any]:
    """All that a key holds of one component."""
    digest = code_digest(kind, spec.name)
    return spec.identity() | {"version": get(kind, spec.name).version} | ({"code": digest} if digest else {})


def code_digest(kind: str, name: str) -> str:
    """Of a plugin's code and that of any plugin that it uses. Empty for a built-in."""
    if (kind, name) not in _plugins:
        return ""
    return key_of([code(kind, name).digest, *(code_digest(*used) for used in get(kind, name).uses())])


def code(kind: str, name: str) -> Code:
    """Fixed until `reread_code`, so that a plugin that changes its own globals keeps its keys in a grid."""
    plugin, component = _plugins[kind, name], _components[kind][name]
    if plugin.code is None:
        own = [base.__module__ for base in component.__mro__ if issubclass(base, Component)]
        plugin.code = code_of(component, set(map(package_of, own)))
    return plugin.code


def reread_code() -> None:
    for plugin in _plugins.values():
        plugin.code = None


def plugins() -> dict[tuple[str, str], Plugin]:
    """By kind and name."""
    _load_installed()
    return {key: plugin for key, plugin in _plugins.items() if key not in _contested}


def close() -> None:
    """For a trial's process, whose plugins are exactly those that it is sent."""
    global _installed_are_loaded, _only_adopts
    _installed_are_loaded = _only_adopts = True


def adopt(kind: str, name: str, component: type[Component], module: str, digest: str) -> None:
    _components[kind][name], _plugins[kind, name] = component, Plugin(module, "", code=Code(digest, {}))


def remove(kind: str, name: str) -> None:
    del _components[kind][name]
    _plugins.pop((kind, name), None)


def remove_unloaded() -> None:
    """The components of modules that failed to import, or were unloaded."""
    for key in [key for key, plugin in _plugins.items() if plugin.module not in sys.modules]:
        remove(*key)


@contextmanager
def loading(label: str, module: str) -> Iterator[None]:
    """Around a plugin's import. Its failure is a warning, and an error only once it is needed."""
    broken.pop(label, None)
    try:
        yield
    except (Exception, SystemExit) as error:
        remove_unloaded()
        if isinstance(error, DuplicateError):
            raise
        place = culprit(error, [package_of(module)]) or label
        broken[label] = f"{place}: {_worded(error)}"
        warnings.warn(f"a plugin failed to load. {broken[label]}", PluginWarning, stacklevel=1)


def blame(error: BaseException) -> str:
    """An error in words, with the file and line of the plugin that it came from, if it did."""
    place = culprit(error, {package_of(plugin.module) for plugin in _plugins.values()})
    return f"{_worded(error)} It came from {place}." if place else _worded(error)


def kind_named(word: str) -> str:
    """A kind from its name, singular or plural."""
    if (kind := word.lower().removesuffix("s")) not in ALL_KINDS:
        raise InputError(f"There is no kind of component {word!r}. {suggest(word, ALL_KINDS)}")
    return kind


@cache
def _import_built_ins(kind: str) -> None:
    package = importlib.import_module(_PACKAGES[kind])
    for module in pkgutil.iter_modules(package.__path__):
        importlib.import_module(f"{package.__name__}.{module.name}")


def _load_installed() -> None:
    global _installed_are_loaded
    if _installed_are_loaded:
        return
    _installed_are_loaded = True
    for entry in sorted(entry_points(group=ENTRY_POINTS), key=lambda entry: entry.value):
        try:
            with loading(entry.value, entry.module):
                entry.load()
        except DuplicateError as error:  # which must not stop the commands that need neither
            broken[entry.value] = str(error)
            if error.key in _plugins:
                _contested[error.key] = str(error)
            warnings.warn(f"a plugin failed to load. {error}", PluginWarning, stacklevel=1)


def _worded(error: BaseException) -> str:
    said = error.msg if isinstance(error, SyntaxError) else str(error)
    return said if isinstance(error, InputError) else f"{type(error).__name__}: {said.rstrip('.')}."


def _execution(frame: FrameType) -> CodeType:
    while frame.f_code.co_name != "<module>" and frame.f_back:
        frame = frame.f_back
    return frame.f_code


def _require_free(kind: str, name: str, component: type, new: Plugin) -> None:
    if not (taken := _components[kind].get(name)):
        return
    old = _plugins.get((kind, name))
    same_class = old and (old.module, taken.__qualname__) == (new.module, component.__qualname__)
    if not (old and same_class and old.execution is not new.execution):
        by = old.place if old else taken.__module__
        raise DuplicateError(
            f"{new.place}: the {kind} '{name}' is already registered by {by}. Rename one.", (kind, name)
        )


def _require_well_formed(kind: str, name: object, component: Any) -> None:
    if not (isinstance(name, str) and NAME.fullmatch(name)):
        raise InputError(f"{name!r} cannot name a {kind}. Use letters, digits and hyphens.")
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
