"""What all figures share: their style, and the ways that they are stored."""

import base64
import io
import textwrap
import warnings
from collections.abc import Iterator, Mapping, Sized
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gcdbench.core.files import atomic
from gcdbench.core.settings import short_name
from gcdbench.results.rows import Row

_STYLE = {
    "text.parse_math": False,  # a dollar in a name is a dollar
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "legend.frameon": False,
    "savefig.dpi": 130,
    "pdf.fonttype": 42,
}


class Plot(NamedTuple):
    name: str
    """Of its file."""
    title: str
    caption: str
    figure: Figure

    def stored(self, folder: Path, suffix: str) -> str:
        """Writes its file, and gives it as a PNG in base64."""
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


def panels(rows: int, columns: int, width: float, height: float, **options: Any) -> tuple[Figure, Any]:
    figure = Figure((width, height), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **options)


def wrapped(text: str, width: int = 40) -> str:
    return "\n".join(textwrap.wrap(text, width, max_lines=3, placeholder=" ..."))


def cut_note(shown: Sized, whole: Sized, what: str) -> str:
    return f" These are the first {len(shown)} of {len(whole):,} {what}." if len(shown) < len(whole) else ""


def mark_choices(ax: Axes, points: Mapping[Row, tuple[float, float]]) -> None:
    """Where rows chose different settings in validation, these may be all that sets them apart."""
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
    style: dict[str, Any] = {"size": 7, "color": "dimgrey", "ha": "center"}
    backing = {"color": "white", "alpha": 0.8, "pad": 0}
    for row, point in points.items():
        values = list(chosen[row].values())
        text = values[0] if len(set(values)) == 1 else " / ".join(values)
        ax.annotate(text, point, (0, 7), textcoords="offset points", bbox=backing, **style)
    names = dict.fromkeys(" / ".join(map(short_name, values)) for values in chosen.values() if values)
    ax.figure.suptitle(f"In grey, as validation chose: {'; '.join(names)}", **style)
