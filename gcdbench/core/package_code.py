"""Detects edits to gcdbench's own source, so that an edited built-in is never served an old result.

`released_code.json` holds a digest of every module that can affect a result, as it was released. A component
that depends on a module with another digest gets a `code` entry in its identity, as a plugin does. Without
edits there is no such entry, so stored runs keep their hashes.
"""

import json
import os
from collections.abc import Iterable
from functools import cached_property
from importlib.util import decode_source
from pathlib import Path

from gcdbench.core.files import write_text
from gcdbench.core.keys import key_of_text
from gcdbench.core.settings import within
from gcdbench.core.source_code import imported_names, syntax_digest

IGNORE_EDITS = "GCDBENCH_IGNORE_EDITS"
_FORMAT = 1
_TRACKED = (
    *(f"gcdbench.{name}" for name in ("methods", "components", "data", "engine", "core.keys")),
    *(f"gcdbench.{name}" for name in ("cluster", "congcd", "losses", "metrics")),
)
"""The rest of the package reads configs, schedules work and shows results, but computes none."""
_EXPORTS = "gcdbench.extend"
_ENGINE = "gcdbench.engine"
_ENGINE_KINDS = {
    "method": ("train", "checkpoints", "stages.training", "stages.chain"),
    "evaluator": (
        "stages.evaluation",
        "stages.scoring",
        "stages.held_out",
        "stages.run_files",
        "imported",
        "predictions",
    ),
    "estimator": ("stages.class_count",),
}
"""The engine modules that count as part of every component of a kind.

All other engine modules count as part of the backbone, whose identity is in the hash of every stage.
"""


class PackageCode:
    """The source of the package in a folder, as it was when this object was made."""

    def __init__(self, folder: Path) -> None:
        self._file = folder / "core" / "released_code.json"
        self._sources: dict[str, tuple[str, str]] = {}
        for path in folder.rglob("*.py"):
            package = ".".join(["gcdbench", *path.parent.relative_to(folder).parts])
            name = package if path.stem == "__init__" else f"{package}.{path.stem}"
            if path.is_file() and (within(name, _TRACKED) or name == _EXPORTS):
                self._sources[name] = decode_source(path.read_bytes()), package
        self._exports = self._sources.pop(_EXPORTS)
        self._dependencies: dict[tuple[str, frozenset[str]], set[str]] = {}

    @cached_property
    def edited(self) -> dict[str, str]:
        """The digest of each module that is new, or whose code differs from the released one."""
        released = json.loads(self._file.read_bytes())["modules"]
        edited = {}
        for name, (text, _) in self._sources.items():
            text_digest, code_digest = released.get(name, " ").split(" ")
            # Comparing the text first spares parsing the whole package in every process.
            if key_of_text(text) != text_digest and syntax_digest(text) != code_digest:
                edited[name] = syntax_digest(text)
        return edited

    def edits_affecting(self, kind: str, imports: Iterable[str]) -> dict[str, str]:
        """Returns the part of `edited` that a component depends on.

        Args:
            kind: The component's kind, which decides the engine modules that run it.
            imports: The modules that define the component, and the names that they import.
        """
        if not self.edited or os.environ.get(IGNORE_EDITS) == "1":
            return {}
        if (key := (kind, frozenset(imports))) not in self._dependencies:
            self._dependencies[key] = self.dependencies(*key)
        return {name: digest for name, digest in self.edited.items() if name in self._dependencies[key]}

    def dependencies(self, kind: str, imports: Iterable[str]) -> set[str]:
        """Returns those modules, the kind's engine modules, and all that they import however indirectly."""
        pending = [name for name in self._sources if _engine_kind(name) == kind] + self._resolved(imports)
        found = set()
        while pending:
            if (name := pending.pop()) in self._sources and name not in found:
                found.add(name)
                linked = [name.rpartition(".")[0], *self._resolved(imported_names(*self._sources[name]))]
                # The engine's stages import each other, but an edit to scoring must not repeat a training.
                pending += [each for each in linked if not within(each, [_ENGINE])]
        return found

    def record_as_released(self) -> None:
        """Declares that this source gives the released results, so that it gets the released hashes."""
        modules = {
            name: f"{key_of_text(text)} {syntax_digest(text)}" for name, (text, _) in self._sources.items()
        }
        write_text(
            self._file, json.dumps({"format": _FORMAT, "modules": modules}, indent=1, sort_keys=True) + "\n"
        )

    def _resolved(self, imports: Iterable[str]) -> list[str]:
        """Replaces each name from `gcdbench.extend` by its module, so that only those in use count."""
        names = list(imports)
        if _EXPORTS not in names:
            return names
        used = {name.rpartition(".")[2] for name in names if name.startswith(f"{_EXPORTS}.")}
        origins = [name.rpartition(".") for name in imported_names(*self._exports)]
        return names + [module for module, _, name in origins if name in used or not used or "*" in used]


def _engine_kind(module: str) -> str | None:
    if not within(module, [_ENGINE]):
        return None
    part = module.removeprefix(f"{_ENGINE}.")
    return next((kind for kind, parts in _ENGINE_KINDS.items() if within(part, parts)), "backbone")
