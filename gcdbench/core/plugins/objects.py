"""The digest of a class: of its files, or in a script or a notebook of the code and values that it uses."""

import dis
import hashlib
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, reduce
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from gcdbench.core.keys import key_of
from gcdbench.core.plugins.modules import Snapshot, snapshot


class Code(NamedTuple):
    digest: str
    modules: Snapshot


def code_of(component: type, packages: Collection[str]) -> Code:
    """`packages` are the plugin's own, even if they are installed. No path enters the digest."""
    reader = _Reader()
    description = reader.describe(component)
    modules = snapshot(reader.modules, packages)
    texts = sorted([PurePath(module.path).name, module.text] for module in modules.values())
    return Code(key_of([description, texts]), modules)


class _Reader:
    """Describes values as JSON. What can be imported is only named, and its module noted."""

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
            case CodeType():
                return [value.co_code, value.co_consts, value.co_names, value.co_varnames]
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
            state = value.__reduce_ex__(4)
            return [list(part) if isinstance(part, Iterator) else part for part in state]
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
    """Not the bookkeeping of Python or pydantic, which differs from one process to the next."""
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
