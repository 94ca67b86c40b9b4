"""Loads the plugins that a config or a command names, and loads them again once they are edited."""

import importlib
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gcdbench.core import registry
from gcdbench.core.errors import DuplicateError, InputError, nearest
from gcdbench.core.files import absolute
from gcdbench.core.keys import key_of
from gcdbench.core.plugins import modules
from gcdbench.core.plugins.modules import Module, Snapshot

Plugins = str | Path | Iterable[str | Path]
"""Python files, or the names of modules."""


class Place(NamedTuple):
    """A file or a module's name, with the folders to look in besides Python's own."""

    source: Path | str
    folders: tuple[Path, ...]


class _Read(NamedTuple):
    module: str
    snapshot: Snapshot


_loaded: dict[Place, _Read] = {}


def load_plugins(plugins: Plugins = ()) -> None:
    """Register the components of some files or modules. They stay, and are reloaded whenever they change."""
    load(locate(plugins))


def locate(plugins: Plugins, folder: Path | None = None) -> list[Place]:
    """A relative name is looked for in `folder`, and then in the current one."""
    folders = tuple(dict.fromkeys([folder or Path.cwd(), Path.cwd()]))
    listed = [plugins] if isinstance(plugins, str) or not isinstance(plugins, Iterable) else plugins
    return [_locate(plugin, folders) for plugin in listed]


def load(places: Sequence[Place]) -> None:
    importlib.invalidate_caches()
    stems = Counter(place.source.stem for place in set(places) if isinstance(place.source, Path))
    wanted = {place: _read(place, stems) for place in places}
    served = _merged(wanted.values())
    for place, earlier in _loaded.items():
        with suppress(InputError):  # one that is gone or displaced by a new one
            if place not in wanted:
                read = _read(place, stems, earlier.module)
                served, wanted[place] = _merged([*wanted.values(), read]), read
    if wanted != _loaded or any(str(place.source) in registry.broken for place in places):
        _reload(wanted, served, places)
    registry.reread_code()


def _reload(wanted: dict[Place, _Read], served: Snapshot, asked: Sequence[Place]) -> None:
    for name in {*served, *(name for read in _loaded.values() for name in read.snapshot)}:
        sys.modules.pop(name, None)
    for place in _loaded:
        registry.broken.pop(str(place.source), None)
    registry.remove_unloaded()
    modules.serve(served)
    _loaded.clear()
    for place, read in wanted.items():
        try:
            with registry.loading(str(place.source), read.module):
                importlib.import_module(read.module)
            _loaded[place] = read
        except DuplicateError:
            if place in asked:
                raise


def _locate(plugin: object, folders: tuple[Path, ...]) -> Place:
    if not isinstance(plugin, str | Path) or not str(plugin).strip() or "\0" in str(plugin):
        raise InputError(f"plugins: expected a Python file or a module's name, got {plugin!r}.")
    name = str(plugin)
    paths = [absolute(name if name.startswith("~") else folder / name) for folder in folders]
    if name.endswith(".py"):
        if file := next((path for path in paths if path.is_file()), None):
            return Place(file, (file.parent,))
    elif all(map(str.isidentifier, name.split("."))) and _found(name, folders):
        return Place(name, folders)
    guess = nearest(paths[0].name, (file.name for file in paths[0].parent.glob("*.py")))
    hint = (
        f"Did you mean '{Path(name).with_name(guess)}'?"
        if guess
        else "Give a .py file, or an installed module."
    )
    raise InputError(f"plugins: there is no Python file or module '{name}' in {folders[0]}. {hint}")


def _found(name: str, folders: Sequence[Path]) -> Module | None:
    try:
        return modules.on_disk(name, folders)
    except (SyntaxError, UnicodeError):
        raise InputError(
            f"plugins: the module '{name}' is not text that Python reads. Save it as UTF-8."
        ) from None


def _read(place: Place, stems: Counter[str], name: str = "") -> _Read:
    if isinstance(place.source, str):
        name, root = place.source, _found(place.source, place.folders)
    else:
        try:
            root = Module.read(place.source)
        except (OSError, SyntaxError, UnicodeError) as error:
            raise InputError(f"plugins: cannot read {place.source} ({error}). Save it as UTF-8.") from None
        name = name or _module_name(place, root, stems)
    if root is None:
        raise InputError(f"plugins: the module '{name}' is gone.")

    def find(each: str) -> Module | None:
        return root if each == name else _found(each, place.folders)

    return _Read(name, modules.snapshot([name], [modules.package_of(name)], find))


def _module_name(place: Place, root: Module, stems: Counter[str]) -> str:
    """The file's own, by which its neighbours import it, unless that means something else."""
    stem = Path(root.path).stem
    free = stem.isidentifier() and stems[stem] == 1 and modules.may_be_a_plugin(stem)
    return stem if free and _found(stem, place.folders) == root else f"plugin_{key_of(root.path)}"


def _merged(reads: Iterable[_Read]) -> Snapshot:
    merged: Snapshot = {}
    for read in reads:
        for name, module in read.snapshot.items():
            if (other := merged.setdefault(name, module)).path != module.path:
                raise InputError(f"plugins: {other.path} and {module.path} are both '{name}'. Rename one.")
    return merged
