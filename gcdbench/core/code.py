"""The digest of source code that is part of every key, so that edited code is never served an old result.

A stage names the modules and the components that compute it, and their imports supply the rest. Comments,
docstrings and layout do not count.
"""

import ast
from collections.abc import Iterable
from functools import lru_cache
from importlib.util import decode_source, resolve_name
from pathlib import Path
from typing import Any

from gcdbench.core.keys import key_of
from gcdbench.core.settings import within

COMPUTING = tuple(
    f"gcdbench.{name}"
    for name in (
        "methods",
        "components",
        "data",
        "engine",
        "core.keys",
        "cluster",
        "congcd",
        "losses",
        "metrics",
    )
)
"""The rest of the package reads configs, schedules work, and stores and shows results."""
COMPUTING_NOTHING = tuple(
    f"gcdbench.{name}"
    for name in (
        *("engine.host", "engine.nvidia", "engine.provenance", "engine.resources"),
        *("engine.train.size", "engine.train.tensorboard", "data.download"),
        *("data.split", "data.continual"),  # what they give enters the keys by its content
    )
)
"""The exceptions within those packages."""
_EXPORTS = "gcdbench.extend"


class PackageCode:
    """The source of gcdbench in a folder, as it was when this object was made."""

    def __init__(self, folder: Path) -> None:
        self._sources: dict[str, tuple[str, str]] = {}
        for path in folder.rglob("*.py"):
            package = ".".join(["gcdbench", *path.parent.relative_to(folder).parts])
            name = package if path.stem == "__init__" else f"{package}.{path.stem}"
            computes = within(name, COMPUTING) and not within(name, COMPUTING_NOTHING)
            if path.is_file() and (computes or name == _EXPORTS):
                self._sources[name] = decode_source(path.read_bytes()), package
        self._exports = self._sources.pop(_EXPORTS)
        self._digests: dict[frozenset[str], dict[str, str]] = {}

    def digests(self, names: Iterable[str]) -> dict[str, str]:
        """Returns the digest of some modules, and of all that they import however indirectly, by name."""
        if (roots := frozenset(names)) not in self._digests:
            pending, found = self._resolved(roots), {}
            while pending:
                if (name := pending.pop()) in self._sources and name not in found:
                    found[name] = syntax_digest(self._sources[name][0])
                    pending += self._resolved(imported_names(*self._sources[name]))
            self._digests[roots] = dict(sorted(found.items()))
        return self._digests[roots]

    def _resolved(self, imports: Iterable[str]) -> list[str]:
        """Replaces each name from `gcdbench.extend` by its module, so that only those in use count."""
        names = list(imports)
        if _EXPORTS not in names:
            return names
        used = {name.rpartition(".")[2] for name in names if name.startswith(f"{_EXPORTS}.")}
        origins = [name.rpartition(".") for name in imported_names(*self._exports)]
        return names + [module for module, _, name in origins if name in used or not used or "*" in used]


@lru_cache(maxsize=4096)
def syntax_digest(text: str) -> str:
    """Hashes a module's syntax tree, ignoring comments, docstrings, `Field` descriptions and layout."""
    try:
        return key_of(_as_json(ast.parse(text)))
    except (SyntaxError, ValueError):
        return key_of(text)  # importing it will report the error


@lru_cache(maxsize=4096)
def imported_names(text: str, package: str) -> list[str]:
    """Returns every module that the text may import, even inside a function.

    `from a import b` gives both `a` and `a.b`. Relative imports are resolved against `package`.
    """
    try:
        nodes = ast.walk(ast.parse(text))
    except (SyntaxError, ValueError):
        return []
    names = []
    for node in nodes:
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "gcdbench":
            names.append(f"gcdbench.{node.attr}")  # which the package imports on first use
        elif isinstance(node, ast.ImportFrom) and node.level <= package.count(".") + bool(package):
            base = resolve_name("." * node.level + (node.module or ""), package)
            names += [base, *(f"{base}.{alias.name}" for alias in node.names)]
    return names


def _as_json(node: Any) -> Any:
    """Unlike `ast.dump` this omits empty fields, which newer versions of Python add to the tree."""
    match node:
        case ast.Constant(value=value):
            return repr(value)
        case ast.Call(func=ast.Name("Field") | ast.Attribute(attr="Field")):
            node.keywords = [keyword for keyword in node.keywords if keyword.arg != "description"]
        case list():
            return [_as_json(item) for item in node if not _does_nothing(item)]
    if not isinstance(node, ast.AST):
        return node
    fields = {name: _as_json(value) for name, value in ast.iter_fields(node)}
    return [type(node).__name__, {name: value for name, value in fields.items() if value not in (None, [])}]


def _does_nothing(node: object) -> bool:
    """Tells whether a statement is a docstring, `...` or `pass`."""
    return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))
