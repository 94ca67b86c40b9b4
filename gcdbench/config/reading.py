"""Config files and `KEY=VALUE` text into plain values. YAML is data only."""

import warnings
from collections.abc import Iterable, Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from gcdbench.config.outline import MOST_BYTES, outline
from gcdbench.core.errors import InputError, nearest, suggest
from gcdbench.core.files import absolute, atomic


def bundled_configs() -> dict[str, Path]:
    package = Path(str(files("gcdbench")))
    # A wheel holds the configs inside the package, and a checkout beside it.
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def find_config(name: str | Path) -> Path:
    """A file, or else the bundled config of that name."""
    path, bundled = absolute(name), bundled_configs()
    if path.exists() and not path.is_dir():
        return path
    if str(name) in bundled:
        return bundled[str(name)]
    if guess := nearest(path.name, (file.name for file in path.parent.glob("*.y*ml"))):
        raise InputError(f"There is no config file '{name}'. Did you mean '{Path(name).with_name(guess)}'?")
    raise InputError(f"'{name}' is neither a config file nor a bundled config. {suggest(name, bundled)}")


def read_config(path: Path) -> tuple[dict[str, Any], dict[str, int]]:
    """With the line of each dotted key."""
    try:
        with path.open("rb") as file:
            content, lines = _parse(file.read(MOST_BYTES + 1), str(path))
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
    """YAML 1.2, in which 1e-3 is a number and a repeated key is an error."""
    try:
        with warnings.catch_warnings(action="ignore"):
            lines = outline(source, origin)
            return YAML(typ="safe", pure=True).load(source), lines
    except MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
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
