"""A first pass over YAML: it refuses what would be too much to build, and notes the line of each key."""

from dataclasses import dataclass
from typing import Any

from ruamel.yaml import YAML, events

from gcdbench.core.errors import InputError

MOST_BYTES = 256 * 1024
DEEPEST = 20
MOST_VALUES = 200_000
"""With every alias expanded."""


@dataclass
class _Open:
    """A mapping or a list that has not ended yet."""

    path: str
    is_mapping: bool
    anchor: str | None
    values_before: int
    key: str | None = None
    """The key whose value comes next."""
    height: int = 1


def outline(source: bytes | str, origin: str) -> dict[str, int]:
    """The first line of each dotted key. Lists add nothing to a path."""
    if len(source) > MOST_BYTES:
        raise InputError(
            f"{origin} is over the limit of {MOST_BYTES // 1024} KB for a config. Is it the right file?"
        )
    lines: dict[str, int] = {}
    anchors: dict[str | None, tuple[int, int]] = {}
    stack, values = [_Open("", is_mapping=False, anchor=None, values_before=0)], 0
    event: Any
    for event in YAML(typ="safe", pure=True).parse(source):
        top, line = stack[-1], event.start_mark.line + 1
        if isinstance(event, events.CollectionEndEvent):
            anchors[top.anchor] = values - stack.pop().values_before, top.height
            stack[-1].height = max(stack[-1].height, top.height + 1)
        if not isinstance(event, events.NodeEvent):
            continue
        size, height = 1, 0
        if isinstance(event, events.AliasEvent):
            if any(each.anchor == event.anchor for each in stack):
                raise InputError(f"{origin}, line {line}: *{event.anchor} contains itself. Remove the alias.")
            size, height = anchors.get(event.anchor, (1, 0))
            top.height = max(top.height, height + 1)
        path = top.path
        if top.is_mapping and top.key is None:
            top.key = str(getattr(event, "value", "?"))
            lines.setdefault(f"{path}{top.key}", line)
        elif top.is_mapping:
            path, top.key = f"{path}{top.key}.", None
        if isinstance(event, events.CollectionStartEvent):
            stack.append(_Open(path, isinstance(event, events.MappingStartEvent), event.anchor, values))
        values += size
        if len(stack) - 1 + height > DEEPEST:
            raise InputError(f"{origin}, line {line}: nested over the limit of {DEEPEST} levels. Flatten it.")
        if values > MOST_VALUES:
            raise InputError(
                f"{origin}, line {line}: its aliases expand to over the limit of {MOST_VALUES:,} values. "
                "Use fewer."
            )
    return lines
