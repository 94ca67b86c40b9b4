"""Hashes a plugin's code, so that an edit repeats its runs.

A class from a file is hashed by the source of that file and of the user's files that it imports. A class
from a script or a notebook has no such file, and is hashed by its bytecode and the values that it uses.
"""

import dis
import hashlib
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property, reduce
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

from gcdbench.core.code import imported_names, syntax_digest
from gcdbench.core.component import Component
from gcdbench.core.keys import key_of
from gcdbench.core.plugins.modules import package_of, snapshot
from gcdbench.core.plugins.state import Code, Key, state


def plugin_code(key: Key) -> Code:
    """Returns a plugin's code as first read, so that one that changes its own globals keeps its hash."""
    plugin = state.plugins[key]
    plugin.code = plugin.code or _read_code(plugin.component)
    return plugin.code


def plugin_digest(key: Key) -> str:
    """Hashes a plugin's code and that of the plugins that it uses. Gives an empty string for a built-in."""
    if not (plugin := state.plugins.get(key)):
        return ""
    return key_of([plugin_code(key).digest, *map(plugin_digest, plugin.component.uses())])


def _read_code(component: type) -> Code:
    """No folder enters the digest, so a plugin can be moved."""
    describer = _Describer()
    description = describer.describe(component)
    # A plugin's own packages count even if they are installed.
    packages = {package_of(base.__module__) for base in component.__mro__ if issubclass(base, Component)}
    modules = snapshot(describer.modules, packages)
    files = sorted([PurePath(module.path).name, syntax_digest(module.text)] for module in modules.values())
    imports = describer.modules.union(*(imported_names(module.text, "") for module in modules.values()))
    ours = frozenset(name for name in imports if package_of(name) == "gcdbench")
    return Code(key_of([description, files]), modules, ours)


class _Describer:
    """Describes values as JSON. A value that can be imported is only named, and its module is noted."""

    def __init__(self) -> None:
        self.modules: set[str] = set()
        self._described: dict[int, tuple[Any, str]] = {}

    def describe(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, float, complex, str, bytes):
            return repr(value)
        if isinstance(value, ModuleType):
            self.modules.add(value.__name__)
            # Its submodules are reached as attributes, which name no module.
            self.modules.update(name for name in sys.modules if name.startswith(f"{value.__name__}."))
            return value.__name__
        if callable(value) and _is_importable(value):
            self.modules.add(value.__module__)
            return value.__qualname__
        if id(value) not in self._described:
            self._described[id(value)] = value, "itself"  # holding the value keeps its id from reuse
            self._described[id(value)] = value, key_of(self._parts(value))
        return self._described[id(value)][1]

    def _parts(self, value: Any) -> Any:
        if isinstance(value, set | frozenset):
            return sorted(map(self.describe, value))
        return [type(value).__name__, *map(self.describe, self._contents(value))]

    def _contents(self, value: Any) -> list[Any]:
        match value:
            case Mapping():
                return [part for pair in value.items() for part in pair]
            case list() | tuple():
                return list(value)
            case type():
                members = {name: each for name, each in vars(value).items() if _is_behaviour(name, each)}
                return [value.__bases__, members]
            case FunctionType():
                return self._of_function(value)
            case CodeType():  # no instruction of a function loads its docstring
                steps = [(step.opname, step.argval) for step in dis.get_instructions(value)]
                return [steps, value.co_varnames]
            case classmethod() | staticmethod():
                return [value.__func__]
            case property():
                return [value.fget, value.fset]
            case cached_property():
                return [value.func]
        if (array := _as_array(value)) is not None:
            content = array.tolist() if array.dtype.hasobject else hashlib.sha256(array.tobytes()).digest()
            return [array.shape, str(array.dtype), content]
        if "__wrapped__" in getattr(value, "__dict__", ()):
            return [value.__wrapped__]
        with suppress(Exception):  # a lock or an open file has no state that could be read
            return [list(part) if isinstance(part, Iterator) else part for part in value.__reduce_ex__(4)]
        return []

    def _of_function(self, function: FunctionType) -> list[Any]:
        used = {}
        for step in _steps(function.__code__):
            if step.opname == "IMPORT_NAME":
                self.modules.add(step.argval)
            elif step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and step.argval in function.__globals__:
                used[step.argval] = function.__globals__[step.argval]
        enclosed = []
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # not set yet
                enclosed.append(cell.cell_contents)
        return [function.__code__, function.__defaults__, function.__kwdefaults__, used, enclosed]


def _is_importable(value: Any) -> bool:
    try:
        found = reduce(getattr, value.__qualname__.split("."), sys.modules[value.__module__])
    except (AttributeError, KeyError):
        return False
    return found is value and value.__module__ != "__main__"


def _is_behaviour(name: str, member: Any) -> bool:
    """Tells a class's own members from the bookkeeping of Python and pydantic, which varies by process."""
    return isinstance(member, FunctionType) or not (name.endswith("__") or name == "_abc_impl")


def _steps(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _steps(constant)


def _as_array(value: Any) -> Any:
    numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    return value if numpy and isinstance(value, numpy.ndarray) else None
