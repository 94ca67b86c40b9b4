"""An MkDocs hook that generates `reference.md` from the settings' models, so that it stays up to date."""

import html
import json
from collections.abc import Iterator, Mapping
from typing import Any

from mkdocs.structure.files import File, Files
from pydantic.fields import FieldInfo

from gcdbench.config.described import TOP, section_settings
from gcdbench.core import registry

_BOUNDS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}
_INTRODUCTION = """# Config reference

This page lists the settings of a run and of each built-in component. A method's
[recipe](methods/README.md#recipes) can change the defaults. [Configs](grids.md) describes the keys that
shape a grid: `grid`, `seeds`, `baseline`, `table`, `published`, `plugins` and `extends`.
"""


def on_files(files: Files, config: Any) -> Files:
    files.append(File.generated(config, "reference.md", content="\n".join(_page())))
    return files


def _page() -> Iterator[str]:
    yield _INTRODUCTION
    for section, fields in section_settings().items():
        yield "" if section == TOP else f"## {section}\n"
        yield from _table("", fields)
    for kind in registry.ALL_KINDS:
        yield f"## {kind}\n"
        for name in registry.names(kind):
            component = registry.get(kind, name)
            yield f"### {name}\n\n{_escaped(component.description())}\n"
            yield f"Source: {_escaped(component.citation)}.\n" if component.citation else ""
            fields = {path: field for path, field in component.Params.leaves().items() if path != "name"}
            yield from _table(f"addons.{name}." if kind == "addon" else f"{kind}.", fields)


def _table(prefix: str, fields: Mapping[str, FieldInfo]) -> Iterator[str]:
    if fields:
        yield "| Key | Default | Range | Meaning |\n|---|---|---|---|"
    for path, field in fields.items():
        default = (
            "required"
            if field.is_required()
            else f"`{json.dumps(field.default, default=str).strip(chr(34))}`"
        )
        bounds = [
            f"{sign}\N{NO-BREAK SPACE}{getattr(mark, name)}"
            for mark in field.metadata
            for name, sign in _BOUNDS.items()
            if hasattr(mark, name)
        ]
        choices = [each for each in getattr(field.annotation, "__args__", ()) if isinstance(each, str)]
        allowed, meaning = _escaped(", ".join(bounds + choices)), _escaped(field.description or "")
        yield f"| `{prefix}{path}` | {default} | {allowed} | {meaning} |"
    yield ""


def _escaped(text: str) -> str:
    """Escape the text outside backticks. Markdown itself escapes what is inside them."""
    parts = text.split("`")
    parts[::2] = [html.escape(part, quote=False) for part in parts[::2]]
    return "`".join(parts)
