"""Prints the output of the commands `list`, `new` and `check`."""

import itertools
import json
import os
import shlex
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.table import Table
from rich.text import Text

from gcdbench.api.components import ComponentInfo
from gcdbench.cli.output import console, say

if TYPE_CHECKING:
    from gcdbench.checks.contract import CheckResult

_STYLES = {"passed": "green", "failed": "bold red", "skipped": "dim"}


def show_new(code: Path, config: Path) -> None:
    script, grid = (shlex.quote(os.path.relpath(path)) for path in (code, config))
    say(f"Wrote {script} and {grid}. Next:")
    say(f"  gcdbench check {code.stem} --plugin {script}")
    say(f"  gcdbench grid {grid}")


def show_checks(results: Sequence["CheckResult"]) -> None:
    from gcdbench.checks.running import lacks_a_gpu_check  # which imports torch

    for (kind, name), group in itertools.groupby(results, key=lambda result: (result.kind, result.name)):
        console.print(f"{kind} {name}", style="bold")
        for result in group:
            remark = f": {result.message}" if result.message else ""
            state = (f"  {result.state:8}", _STYLES[result.state])
            console.print(Text.assemble(state, result.check, remark), soft_wrap=True)
    if lacks_a_gpu_check(results):
        console.print("This machine has no usable GPU, so device mistakes were not checked.", style="dim")
    counts = Counter[str](result.state for result in results)
    say(", ".join(f"{counts[state]} {state}" for state in _STYLES if counts[state]) + ".")


def show_list(components: Sequence[ComponentInfo], *, with_parameters: bool) -> None:
    if with_parameters:
        for component in components:
            console.print(Text.assemble((component.name, "bold"), f": {component.description}"))
            if component.citation:
                console.print(f"({component.citation})", style="dim")
            show_settings(component.parameters)
        return
    for kind, group in itertools.groupby(components, key=lambda component: component.kind):
        console.print(kind, style="bold")
        _show_pairs((component.name, component.description) for component in group)


def show_settings(settings: Mapping[str, tuple[Any, str]]) -> None:
    _show_pairs((f"{name} = {_default(value)}", text) for name, (value, text) in settings.items())


def _show_pairs(pairs: Iterable[tuple[str, str]]) -> None:
    table = Table.grid(padding=(0, 2), pad_edge=True)
    table.add_column(no_wrap=True)
    for pair in pairs:
        table.add_row(*pair)
    console.print(table)
    say("")


def _default(value: Any) -> str:
    return (
        "(required)" if value is ... else value if isinstance(value, str) else json.dumps(value, default=str)
    )
