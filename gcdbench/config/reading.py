"""Reads config files and `KEY=VALUE` overrides into plain values. YAML is treated as data and never run."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from gcdbench.core.errors import InputError, nearest, suggest
from gcdbench.core.files import absolute, atomic

MAX_BYTES = 256 * 1024
MAX_DEPTH = 20
MAX_VALUES = 200_000
"""The most values that a config may hold once every YAML alias is expanded."""
_TOO_DEEP = f"nested over the limit of {MAX_DEPTH} levels. Flatten it."


def bundled_configs() -> dict[str, Path]:
    """Returns the configs that ship with the package, by name."""
    package = Path(str(files("gcdbench")))
    # A wheel holds the configs inside the package, and a checkout beside it.
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def find_config(name: str | Path) -> Path:
    """Returns the file at a path, the record in a run's folder, or else the bundled config of that name."""
    path, bundled = absolute(name), bundled_configs()
    for file in (path, path / "record.json"):
        if file.exists() and not file.is_dir():
            return file
    if str(name) in bundled:
        return bundled[str(name)]
    if guess := nearest(path.name, (file.name for file in path.parent.glob("*.y*ml"))):
        raise InputError(f"There is no config file '{name}'. Did you mean '{Path(name).with_name(guess)}'?")
    raise InputError(f"'{name}' is neither a config file nor a bundled config. {suggest(name, bundled)}")


def read_config(path: Path) -> tuple[dict[str, Any], dict[str, int]]:
    """Returns the values in a config file, and the line on which each dotted key first appears."""
    try:
        with path.open("rb") as file:
            content, lines = _parse(file.read(MAX_BYTES + 1), str(path))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} should hold settings as `key: value`, such as `dataset: digits`.")
    return content, lines


def write_config(path: Path, config: Mapping[str, Any]) -> None:
    with atomic(path) as partial:
        YAML().dump(dict(config), partial)


def parse_overrides(texts: str | Iterable[str]) -> list[tuple[str, Any]]:
    return [parse_override(text) for text in ([texts] if isinstance(texts, str) else texts)]


def parse_override(text: str) -> tuple[str, Any]:
    """Splits `KEY=VALUE` into the key and the parsed value."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not (key and equals and value):
        raise InputError(f"--set {text}: expected KEY=VALUE, such as training.epochs=20.")
    if value[0] in "[{\"'":
        return key, _parse(value, f"--set {key}")[0]
    try:
        parsed = _parse(value, key)[0]
    except InputError:
        return key, value
    # Anything but a plain number, truth value or null is text, whatever YAML would make of it.
    is_plain = value == "null" or (isinstance(parsed, int | float) and "#" not in value)
    return key, parsed if is_plain else value


def _parse(source: bytes | str, origin: str) -> tuple[Any, dict[str, int]]:
    """Parses YAML 1.2, in which 1e-3 is a number and a repeated key is an error."""
    if len(source) > MAX_BYTES:
        raise InputError(
            f"{origin} is over the limit of {MAX_BYTES // 1024} KB for a config. Is it the right file?"
        )
    yaml = YAML(typ="safe", pure=True)
    yaml.max_depth = MAX_DEPTH + 1
    try:
        with warnings.catch_warnings(action="ignore"):
            lines = _key_lines(yaml.compose(source), origin)
            return yaml.load(source), lines
    except MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        if isinstance(error, MaxDepthExceededError):
            raise InputError(f"{origin}{line}: {_TOO_DEEP}") from None
        fix = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        if not fix and b"\xc2\xa0" in (
            source if isinstance(source, bytes) else source.encode(errors="ignore")
        ):
            fix = " It has non-breaking spaces, as text copied from a page may. Type plain ones."
        raise InputError(f"{origin}{line}: not valid YAML: {error.problem}.{fix}") from None
    except YAMLError:
        raise InputError(f"{origin} is not text that YAML can read. Save it as UTF-8.") from None
    except (ValueError, TypeError, KeyError, AssertionError) as error:
        raise InputError(f"{origin}: not valid YAML: {error}.") from None


def _key_lines(root: Node | None, origin: str) -> dict[str, int]:
    """Finds the first line of each dotted key, and refuses aliases that would expand to too much."""

    def walk(node: Node, path: str, line: int, parents: tuple[Node, ...]) -> Iterator[tuple[str, int]]:
        line = max(line, node.start_mark.line + 1)  # an alias counts where it is used
        if node in parents:
            raise InputError(f"{origin}, line {line}: *{node.anchor} contains itself. Remove the alias.")
        if isinstance(node, MappingNode | SequenceNode) and len(parents) >= MAX_DEPTH:
            raise InputError(f"{origin}, line {line}: {_TOO_DEEP}")
        yield path, line
        for item in node.value if isinstance(node, SequenceNode) else ():
            yield from walk(item, path, line, (*parents, node))
        for key, value in node.value if isinstance(node, MappingNode) else ():
            name = key.value if isinstance(key.value, str) else "?"
            for child in (key, value):
                yield from walk(child, f"{path}.{name}" if path else name, line, (*parents, node))

    lines: dict[str, int] = {}
    for count, (path, line) in enumerate(walk(root, "", 1, ()) if root else ()):
        if count >= MAX_VALUES:
            raise InputError(
                f"{origin}, line {line}: its aliases expand to over the limit of {MAX_VALUES:,} values. "
                "Use fewer."
            )
        if path:
            lines.setdefault(path, line)
    return lines
