"""The style that all figures share, and how they are saved."""

import base64
import io
import textwrap
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gcdbench.core.files import atomic, printable
from gcdbench.results.labels import symbol
from gcdbench.results.rows import Row

_Item = TypeVar("_Item")

COLUMN_WIDTH = 3.25
"""In inches: one column of a two-column paper. Every figure has this width, so its text needs no scaling."""
_STYLE = {
    "text.parse_math": False,  # a dollar sign in a name must not start a formula
    "font.size": 7,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 7.5,
    "axes.linewidth": 0.6,
    "xtick.labelsize": 6.5,
    "ytick.labelsize": 6.5,
    "legend.fontsize": 6.5,
    "legend.frameon": False,
    "lines.linewidth": 1,
    "lines.markersize": 3.5,
    "savefig.dpi": 240,
    "pdf.fonttype": 42,
}
_NOTE_STYLE: dict[str, Any] = {"size": 5.5, "color": "dimgrey", "ha": "center"}


class Plot(NamedTuple):
    name: str
    """The name of its file, without an extension."""
    title: str
    caption: str
    figure: Figure

    def save(self, folder: Path, suffix: str) -> str:
        """Writes the figure's file, and returns the figure as a PNG in base64."""
        picture = io.BytesIO()
        self.figure.savefig(picture, format="png")
        with atomic(folder / f"{self.name}.{suffix}") as partial:
            if suffix == "png":
                partial.write_bytes(picture.getvalue())
            else:
                self.figure.savefig(partial, format=suffix, metadata={"CreationDate": None})
        return base64.b64encode(picture.getvalue()).decode()


@contextmanager
def drawing() -> Iterator[None]:
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def panels(rows: int, columns: int, height: float, **options: Any) -> tuple[Figure, Any]:
    """Makes a figure that is one column wide, with a two-dimensional array of axes."""
    figure = Figure((COLUMN_WIDTH, height), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **options)


def named_rows(names: Sequence[str], columns: int, spacing: float = 0.27) -> tuple[Figure, Any]:
    """Makes a line of panels that share their rows, with the first name at the top.

    The rows lie `spacing` inches apart, or further if the longest name needs more.
    """
    labels = [wrapped(name, 24, most_lines=8) for name in names]
    spacing = max(spacing, 0.04 + 0.12 * max(len(label.splitlines()) for label in labels))
    figure, (axes,) = panels(1, columns, 0.8 + spacing * len(labels), sharey=True)
    axes[0].set(yticks=range(len(labels)), yticklabels=labels, ylim=(len(labels) - 0.5, -0.7))
    return figure, axes


def note_above(figure: Figure, text: str) -> None:
    """Adds a note over the panels, and makes the figure taller by as much. An empty note adds nothing."""
    if note := wrapped(text, 72, most_lines=8):
        figure.set_figheight(figure.get_figheight() + 0.1 * len(note.splitlines()))
        figure.suptitle(f"{figure.get_suptitle()}\n{note}".strip(), **_NOTE_STYLE)


def legend_below(ax: Axes) -> None:
    """Puts a panel's legend under the whole figure, and makes the figure taller by as much."""
    handles, labels = ax.get_legend_handles_labels()
    if labels and isinstance(figure := ax.figure, Figure):
        columns = max(1, min(len(labels), 50 // (8 + max(map(len, labels)))))
        figure.set_figheight(
            figure.get_figheight() + 0.14 * sum(1 + each.count("\n") for each in labels) / columns
        )
        figure.legend(handles, labels, loc="outside lower center", ncols=columns)


def wrapped(text: str, width: int = 48, most_lines: int = 3) -> str:
    return "\n".join(textwrap.wrap(printable(text), width, max_lines=most_lines, placeholder=" ..."))


def in_parts(items: Sequence[_Item], size: int, draw: Callable[[Sequence[_Item]], Plot]) -> Iterator[Plot]:
    """Draws as many figures as the items need, with at most `size` in each."""
    starts = range(0, len(items), size)
    for number, start in enumerate(starts, 1):
        plot = draw(items[start : start + size])
        title = plot.title + f" ({number} of {len(starts)})" * (len(starts) > 1)
        yield plot._replace(name=plot.name + f"-{number}" * (number > 1), title=title)


def mark_choices(ax: Axes, points: Mapping[Row, tuple[float, float]]) -> None:
    """Writes beside each point what validation chose, where that differs and so may explain a gap."""
    chosen = {
        row: {
            path: str(row.settings[path])
            for path in row.settings.get("selection.over", ())
            if path in row.settings
        }
        for row in points
    }
    if len({repr(values) for values in chosen.values() if values}) < 2:
        return
    ground = {"facecolor": "white", "edgecolor": "none", "pad": 0.2}  # so that no line crosses the text
    for row, point in points.items():
        values = list(chosen[row].values())
        text = values[0] if len(set(values)) == 1 else " / ".join(values)
        ax.annotate(
            text, point, (0, 4), textcoords="offset points", bbox=ground, in_layout=False, **_NOTE_STYLE
        )
    names = dict.fromkeys(" / ".join(map(symbol, values)) for values in chosen.values() if values)
    note_above(cast(Figure, ax.figure), f"In grey, as validation chose: {'; '.join(names)}")
