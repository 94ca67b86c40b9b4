"""Takes snapshots of a plugin's source files and imports from them, so the code that runs was hashed."""

import sys
import sysconfig
from collections.abc import Callable, Collection, Iterable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType

from gcdbench.core.code import imported_names
from gcdbench.core.plugins.state import Module, Snapshot, state

_NEVER_PLUGINS = {"__main__", "gcdbench", "timm", "torch", "torchvision", *sys.stdlib_module_names}
"""These are no part of a plugin even if they are installed from a checkout."""


class _SnapshotImporter:
    """Imports from the snapshots. Python's cached bytecode would miss an edit within the same second."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not (module := state.sources.get(name)):
            return None
        spec = ModuleSpec(name, self, origin=module.path)  # type: ignore[arg-type]
        spec.has_location, spec.submodule_search_locations = True, list(module.folders) or None
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        pass

    def exec_module(self, module: ModuleType) -> None:
        source = state.sources[module.__name__]
        exec(compile(source.text, source.path, "exec", dont_inherit=True), vars(module))


_importer = _SnapshotImporter()
_first_read: dict[str, tuple[ModuleSpec | None, Module | None]] = {}


def import_from(modules: Snapshot) -> None:
    """Makes Python import these modules, and no earlier ones, from their snapshots."""
    state.sources = dict(modules)
    if _importer not in sys.meta_path:
        sys.meta_path.insert(0, _importer)


def read_module(path: Path, folders: Iterable[str] = ()) -> Module:
    """Reads a source file. A folder is read as a package without an `__init__.py`."""
    return Module(str(path), "" if path.is_dir() else decode_source(path.read_bytes()), tuple(folders))


def on_disk(name: str, folders: Sequence[Path] = ()) -> Module | None:
    """Reads a module without importing it. An installed module comes first, and then one in `folders`."""
    parent, _, last = name.rpartition(".")
    if parent:
        package = on_disk(parent, folders)
        return _of_spec(PathFinder.find_spec(last, package.folders)) if package else None
    specs = (finder.find_spec(name, None) for finder in sys.meta_path if finder is not _importer)
    spec = next(filter(None, specs), None)
    installed = spec and spec.origin and not (spec.has_location and is_local(spec.origin))
    return _of_spec(spec if installed else PathFinder.find_spec(name, list(map(str, folders))) or spec)


def as_imported(name: str) -> Module | None:
    """Returns a module's source as first read after its import, since an edit changes no code in memory."""
    if name in state.sources:
        return state.sources[name]
    if name not in sys.modules:
        return on_disk(name)
    spec = getattr(sys.modules[name], "__spec__", None)
    if name not in _first_read or _first_read[name][0] is not spec:
        _first_read[name] = spec, _of_spec(spec)
    return _first_read[name][1]


def snapshot(
    names: Iterable[str], packages: Collection[str], find: Callable[[str], Module | None] = as_imported
) -> Snapshot:
    """Reads modules with all that they import from `packages` or from files that are not installed."""
    found: Snapshot = {}
    pending, seen = list(names), set[str]()
    while pending:
        if (name := pending.pop()) in seen or not name or not may_be_a_plugin(name):
            continue
        seen.add(name)
        if (module := find(name)) and (package_of(name) in packages or is_local(module.path)):
            found[name] = module
            parent = name.rpartition(".")[0]
            pending += [parent, *imported_names(module.text, name if module.folders else parent)]
    return found


def package_of(name: str) -> str:
    return name.partition(".")[0]


def may_be_a_plugin(name: str) -> bool:
    return package_of(name) not in _NEVER_PLUGINS


def is_local(path: str) -> bool:
    """Tells whether a file is the user's own, and not part of Python or of an installed package."""
    installed = {"site-packages", "dist-packages"} & set(Path(path).parts)
    return not (installed or Path(path).is_relative_to(sysconfig.get_path("stdlib")))


def _of_spec(spec: ModuleSpec | None) -> Module | None:
    if spec is None:
        return None
    folders = list(spec.submodule_search_locations or ())
    path = Path(spec.origin or next(iter(folders), "missing"))
    return read_module(path, folders) if (path.suffix == ".py" or folders) and path.exists() else None
