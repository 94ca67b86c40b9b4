"""Snapshots of a plugin's source files, and imports from them. What runs is then what was hashed."""

import ast
import sys
import sysconfig
import traceback
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from importlib.machinery import ModuleSpec
from importlib.util import decode_source, resolve_name
from pathlib import Path
from types import ModuleType

_NEVER_A_PLUGINS = {"__main__", "gcdbench", "timm", "torch", "torchvision", *sys.stdlib_module_names}
"""Even where they are installed from a checkout."""


@dataclass(frozen=True)
class Module:
    path: str
    text: str
    folders: tuple[str, ...] = ()
    """Of a package, where its submodules are."""

    @classmethod
    def read(cls, path: Path, folders: Iterable[str] = ()) -> "Module":
        """A folder is a package without an `__init__.py`."""
        return cls(str(path), "" if path.is_dir() else decode_source(path.read_bytes()), tuple(folders))


Snapshot = dict[str, Module]


class _Importer:
    """Compiles from the text, since Python's cached bytecode misses an edit within the same second."""

    def __init__(self) -> None:
        self.modules: Snapshot = {}

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not (module := self.modules.get(name)):
            return None
        spec = ModuleSpec(name, self, origin=module.path)  # type: ignore[arg-type]
        spec.has_location, spec.submodule_search_locations = True, list(module.folders) or None
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        pass

    def exec_module(self, module: ModuleType) -> None:
        source = self.modules[module.__name__]
        exec(compile(source.text, source.path, "exec", dont_inherit=True), vars(module))


_importer = _Importer()
_first_seen: dict[str, tuple[ModuleSpec | None, Module | None]] = {}


def serve(modules: Mapping[str, Module]) -> None:
    """From now on these, and no earlier ones, are imported from their snapshot."""
    _importer.modules = dict(modules)
    if _importer not in sys.meta_path:
        sys.meta_path.insert(0, _importer)


def on_disk(name: str, folders: Sequence[Path] = ()) -> Module | None:
    """Without importing it. A module in `folders` comes before any other but an installed one."""
    parent, _, last = name.rpartition(".")
    if parent:
        package = on_disk(parent, folders)
        return _in_folders(last, map(Path, package.folders)) if package else None
    specs = (finder.find_spec(name, None) for finder in sys.meta_path if finder is not _importer)
    spec = next(filter(None, specs), None)
    installed = spec and spec.origin and not (spec.has_location and is_local(spec.origin))
    return (None if installed else _in_folders(name, folders)) or (_of_spec(spec) if spec else None)


def as_imported(name: str) -> Module | None:
    """As it was when first asked for after its import, since an edit changes no code in memory."""
    if name in _importer.modules:
        return _importer.modules[name]
    if name not in sys.modules:
        return on_disk(name)
    spec = getattr(sys.modules[name], "__spec__", None)
    if name not in _first_seen or _first_seen[name][0] is not spec:
        _first_seen[name] = spec, _of_spec(spec) if spec and name != "__main__" else None
    return _first_seen[name][1]


def snapshot(
    names: Iterable[str], packages: Collection[str], find: Callable[[str], Module | None] = as_imported
) -> Snapshot:
    """With all that they import, however indirectly, from `packages` or from files that are not installed."""
    found: Snapshot = {}
    pending, seen = list(names), set[str]()
    while pending:
        if (name := pending.pop()) in seen or not name or not may_be_a_plugin(name):
            continue
        seen.add(name)
        if (module := find(name)) and (package_of(name) in packages or is_local(module.path)):
            found[name] = module
            parent = name.rpartition(".")[0]
            pending += [parent, *_imports(module.text, name if module.folders else parent)]
    return found


def package_of(name: str) -> str:
    return name.partition(".")[0]


def may_be_a_plugin(name: str) -> bool:
    return package_of(name) not in _NEVER_A_PLUGINS


def is_local(path: str) -> bool:
    installed = {"site-packages", "dist-packages"} & set(Path(path).parts)
    return not (installed or Path(path).is_relative_to(sysconfig.get_path("stdlib")))


def culprit(error: BaseException, packages: Collection[str]) -> str:
    """The last file and line of a user's code that an error passed through, or nothing."""
    if isinstance(error, SyntaxError) and error.filename:
        return f"{error.filename}, line {error.lineno}"
    place = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        package, path = package_of(frame.f_globals.get("__name__", "")), frame.f_code.co_filename
        ours = package in _NEVER_A_PLUGINS - {"__main__"}
        if not ours and (package in packages or is_local(path)):
            place = f"{path}, line {line}"
    return place


def _of_spec(spec: ModuleSpec) -> Module | None:
    folders = list(spec.submodule_search_locations or ())
    path = Path(spec.origin or next(iter(folders), "missing"))
    return Module.read(path, folders) if (path.suffix == ".py" or folders) and path.exists() else None


def _in_folders(name: str, folders: Iterable[Path]) -> Module | None:
    for folder in folders:
        package = folder / name
        for path in (package / "__init__.py", folder / f"{name}.py", package):
            if path.is_dir() if path == package else path.is_file():
                return Module.read(path, [str(package)] if path.is_relative_to(package) else [])
    return None


@lru_cache(maxsize=4096)
def _imports(text: str, package: str) -> list[str]:
    """Anywhere in the text. `from a import b` may name a module `a.b`."""
    try:
        nodes = ast.walk(ast.parse(text))
    except (SyntaxError, ValueError):
        return []  # its import will say so
    names = []
    for node in nodes:
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.level <= package.count(".") + bool(package):
            base = resolve_name("." * node.level + (node.module or ""), package)
            names += [base, *(f"{base}.{alias.name}" for alias in node.names)]
    return names
