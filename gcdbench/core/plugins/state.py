"""Everything that a process knows about plugins, in one object that a test can isolate."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

Key = tuple[str, str]
"""A component's kind and name."""


@dataclass(frozen=True)
class Module:
    """A Python module's source, as it was read at one moment."""

    path: str
    text: str
    folders: tuple[str, ...] = ()
    """For a package, the folders that hold its submodules."""


Snapshot = dict[str, Module]
"""Modules by name."""


class Code(NamedTuple):
    """What a plugin's class consists of."""

    digest: str
    """A hash that ignores comments, docstrings and layout."""
    modules: Snapshot
    imports: frozenset[str]
    """The names that it imports from gcdbench."""


class Place(NamedTuple):
    """A plugin's file or module name, with the folders to search besides Python's own."""

    source: Path | str
    folders: tuple[Path, ...]


@dataclass
class Plugin:
    """A component that was registered from outside the package."""

    component: Any
    module: str
    place: str = ""
    """The file and line of its `@register`."""
    execution: CodeType | None = None
    """The execution of the file or notebook cell that defined it. A later one may define it again."""
    code: Code | None = None
    """Computed on first use."""


@dataclass
class State:
    plugins: dict[Key, Plugin] = field(default_factory=dict)
    conflicts: dict[Key, str] = field(default_factory=dict)
    """The error message for each name that two installed packages both register."""
    broken: dict[str, str] = field(default_factory=dict)
    """The error message for each plugin that failed to load."""
    loaded: dict[Place, tuple[str, Snapshot]] = field(default_factory=dict)
    """The module name and the source of each plugin that a config or a command named."""
    sources: Snapshot = field(default_factory=dict)
    """The modules that are imported from their snapshot in place of the disk."""
    entry_points_loaded: bool = False
    in_trial: bool = False
    """In a Ray trial the plugins are exactly those that it was sent, so `@register` adds none."""


state = State()


@contextmanager
def isolated() -> Iterator[None]:
    """Undoes whatever the block registers or loads as a plugin."""
    before = dict(vars(state))
    vars(state).update({name: copy(value) for name, value in before.items()})
    try:
        yield
    finally:
        for name in state.sources.keys() - before["sources"].keys():
            sys.modules.pop(name, None)
        vars(state).update(before)
