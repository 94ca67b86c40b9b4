"""Reads Python source without running it: what it imports, and a hash that ignores its documentation."""

import ast
from functools import lru_cache
from importlib.util import resolve_name
from typing import Any

from gcdbench.core.keys import key_of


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
