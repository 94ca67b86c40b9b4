"""The LaTeX that tables are built from: escaping, footnotes, and a frame that fits the line."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

from gcdbench.core.files import printable

TICK, CROSS = r"\checkmark", r"$\times$"

_GREEK = {
    letter: rf"$\{unicodedata.name(letter).split()[-1].lower().replace('lamda', 'lambda')}$"
    for letter in map(chr, range(0x3B1, 0x3CA))
    if unicodedata.name(letter).split()[-1] != "OMICRON"
}
_ESCAPES = str.maketrans(
    {sign: f"\\{sign}" for sign in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}"}
    | {"Δ": r"$\Delta$", "±": r"$\pm$"}
    | _GREEK
)
_SYMBOLS = (r"\dagger", r"\ddagger", r"\S", r"\P")


def escaped(text: str) -> str:
    """Makes any text print as it is. Greek letters and one-letter settings, such as K, become symbols."""
    plain = " ".join(printable(text).split()).translate(_ESCAPES).replace("--", "-{}-")
    return re.sub(r"(?<=[( ])([A-Za-z])=", r"$\1$=", plain)


def tex_line(*cells: str) -> str:
    return " & ".join(cells) + r" \\"


def title_line(width: int, text: str) -> str:
    return rf"\multicolumn{{{width}}}{{@{{}}l}}{{\emph{{{escaped(text)}}}}} \\"


class Footnotes:
    """Gives each different note a mark."""

    def __init__(self) -> None:
        self._marks: dict[str, str] = {}

    def marks(self, notes: Iterable[str]) -> str:
        own = [self._marks.setdefault(note, self._next_mark()) for note in notes]
        return f"$^{{{','.join(own)}}}$" if own else ""

    def texts(self) -> list[str]:
        return [f"$^{{{mark}}}${escaped(note[0].upper() + note[1:])}." for note, mark in self._marks.items()]

    def _next_mark(self) -> str:
        count = len(self._marks)
        return _SYMBOLS[count] if count < len(_SYMBOLS) else str(count - len(_SYMBOLS) + 1)


def fitted(columns: str, lines: Sequence[str], notes: Sequence[str]) -> str:
    """Frames a table with its notes below. One that is wider than the line is scaled down to fit."""
    return "\n".join(
        [
            r"% Needs \usepackage{booktabs,graphicx}. \input it in a table, or in a table* if it is wide.",
            r"% Bold is the best of its block, among the rows that have no warning.",
            r"\begingroup\footnotesize\setlength{\tabcolsep}{3pt}\providecommand{\checkmark}{$\surd$}%",
            rf"\sbox0{{\begin{{tabular}}{{@{{}}{columns}@{{}}}}",
            *lines,
            r"\end{tabular}}%",
            r"\ifdefined\resizebox\ifdim\wd0>\linewidth\sbox0{\resizebox{\linewidth}{!}{\usebox0}}\fi\fi",
            r"\sbox2{\parbox[t]{\wd0}{\scriptsize\raggedright",
            *notes,
            r"}}%",
            r"\mbox{\vtop{\box0\kern3pt\box2}}\endgroup",
            "",
        ]
    )
