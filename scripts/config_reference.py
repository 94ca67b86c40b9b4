"""A hook of MkDocs that makes the page `reference.md` from the specs, so that it cannot fall behind them."""

import html
import json
from collections.abc import Iterator, Mapping
from typing import Any

from mkdocs.structure.files import File, Files
from pydantic.fields import FieldInfo

from gcdbench.config.selection import Select
from gcdbench.config.spec import RunSpec, TrainingSpec
from gcdbench.core import registry

_BOUNDS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}


def on_files(files: Files, config: Any) -> Files:
    files.append(File.generated(config, "reference.md", content="\n".join(_page())))
    return files


def _page() -> Iterator[str]:
    yield "# Config reference\n"
    yield "Every setting, with its default before any [recipe](grids.md#a-config) changes it.\n"
    yield from _table("", {name: RunSpec.model_fields[name] for name in ("num_classes", "held_out")})
    for section, model in (("training", TrainingSpec), ("select", Select)):
        yield f"## {section}\n"
        yield from _table(f"{section}.", model.leaves())
    for kind in registry.KINDS:
        yield f"## {kind}\n"
        for name in registry.names(kind):
            component = registry.get(kind, name)
            yield html.escape(f"### {name}\n\n{component.description()} ({component.citation})\n")
            yield from _table(
                f"{kind}.", {path: each for path, each in component.Params.leaves().items() if path != "name"}
            )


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
            f"{sign} {getattr(mark, name)}"
            for mark in field.metadata
            for name, sign in _BOUNDS.items()
            if hasattr(mark, name)
        ]
        choices = [each for each in getattr(field.annotation, "__args__", ()) if isinstance(each, str)]
        allowed, meaning = html.escape(", ".join(bounds + choices)), html.escape(field.description or "")
        yield f"| `{prefix}{path}` | {default} | {allowed} | {meaning} |"
    yield ""
