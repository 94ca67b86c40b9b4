"""Loads the plugins that a config or a command names, and loads them again once they are edited."""

import importlib
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from gcdbench.core.errors import DuplicateError, InputError, nearest
from gcdbench.core.files import absolute
from gcdbench.core.keys import forget_folder_digests, key_of
from gcdbench.core.plugins import failures, modules
from gcdbench.core.plugins.state import Module, Snapshot, state
from gcdbench.core.plugins.state import Place as Place

Plugins = str | Path | Iterable[str | Path]
"""Python files, or the names of modules."""


def load_plugins(plugins: Plugins = ()) -> None:
    """Registers the components that some Python files or modules define.

    They stay registered for the rest of the process, and are reloaded whenever their files change.

    Args:
        plugins: One path or module name, or several. A relative path starts at the current folder.

    Raises:
        InputError: If a file is missing, or registers a name that is taken. A plugin that raises an error
            while it is imported only gives a `PluginWarning`.
    """
    load(locate(plugins))


def locate(plugins: Plugins, folder: Path | None = None) -> list[Place]:
    """Finds plugins on disk. A relative name is looked for in `folder`, and then in the current folder."""
    importlib.invalidate_caches()
    folders = tuple(dict.fromkeys([folder or Path.cwd(), Path.cwd()]))
    listed = [plugins] if isinstance(plugins, str) or not isinstance(plugins, Iterable) else plugins
    return [_locate(plugin, folders) for plugin in listed]


def load(places: Sequence[Place]) -> None:
    """Reads these plugins and all earlier ones, and imports them all again if any file has changed."""
    stems = Counter(place.source.stem for place in set(places) if isinstance(place.source, Path))
    wanted = {place: _read(place, stems) for place in places}
    sources = _merged(wanted.values())
    for place, (name, _) in state.loaded.items():
        with suppress(InputError):  # an earlier plugin that is gone, or that a new one displaces
            if place not in wanted:
                read = _read(place, stems, name)
                sources, wanted[place] = _merged([*wanted.values(), read]), read
    if wanted != state.loaded or any(str(place.source) in state.broken for place in places):
        _reload(wanted, sources, places)
    for plugin in state.plugins.values():
        plugin.code = None  # a notebook may have changed the values that it uses
    forget_folder_digests()


def _reload(wanted: dict[Place, tuple[str, Snapshot]], sources: Snapshot, asked: Sequence[Place]) -> None:
    for name in {*sources, *state.sources}:
        sys.modules.pop(name, None)
    for place in state.loaded:
        state.broken.pop(str(place.source), None)
    failures.forget_unloaded()
    modules.import_from(sources)
    state.loaded = {}
    for place, read in wanted.items():
        try:
            with failures.importing(str(place.source), read[0]):
                importlib.import_module(read[0])
            state.loaded[place] = read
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
    elif all(map(str.isidentifier, name.split("."))) and _find(name, folders):
        return Place(name, folders)
    guess = nearest(paths[0].name, (file.name for file in paths[0].parent.glob("*.py")))
    hint = (
        f"Did you mean '{Path(name).with_name(guess)}'?"
        if guess
        else "Give a .py file, or an installed module."
    )
    raise InputError(f"plugins: there is no Python file or module '{name}' in {folders[0]}. {hint}")


def _find(source: Path | str, folders: Sequence[Path]) -> Module | None:
    try:
        return modules.read_module(source) if isinstance(source, Path) else modules.on_disk(source, folders)
    except (OSError, SyntaxError, UnicodeError) as error:
        raise InputError(f"plugins: cannot read {source} ({error}). Save it as UTF-8.") from None


def _read(place: Place, stems: Counter[str], name: str = "") -> tuple[str, Snapshot]:
    """Returns the name under which a plugin is imported, and its source with that of the files it imports."""
    if not (root := _find(*place)):
        raise InputError(f"plugins: the module '{place.source}' is gone.")
    name = name or (place.source if isinstance(place.source, str) else _module_name(place, root, stems))
    return name, modules.snapshot(
        [name], [modules.package_of(name)], lambda each: root if each == name else _find(each, place.folders)
    )


def _module_name(place: Place, root: Module, stems: Counter[str]) -> str:
    """Names a module after its file, so that its neighbours can import it, unless that name is taken."""
    stem = Path(root.path).stem
    free = stem.isidentifier() and stems[stem] == 1 and modules.may_be_a_plugin(stem)
    return stem if free and _find(stem, place.folders) == root else f"plugin_{key_of(root.path)}"


def _merged(plugins: Iterable[tuple[str, Snapshot]]) -> Snapshot:
    merged: Snapshot = {}
    for _, snapshot in plugins:
        for name, module in snapshot.items():
            if (other := merged.setdefault(name, module)).path != module.path:
                raise InputError(f"plugins: {other.path} and {module.path} are both '{name}'. Rename one.")
    return merged
