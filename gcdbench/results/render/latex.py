"""Writes a paper's table as LaTeX."""

import re
import unicodedata
from collections.abc import Iterator

from gcdbench.core.files import printable
from gcdbench.results.paper.table import PaperTable, Text
from gcdbench.results.paper.ticks import CROSS, TICK

_GREEK = {
    letter: rf"$\{unicodedata.name(letter).split()[-1].lower().replace('lamda', 'lambda')}$"
    for letter in map(chr, range(0x3B1, 0x3CA))
    if unicodedata.name(letter).split()[-1] != "OMICRON"
}
_ESCAPES = str.maketrans(
    {sign: f"\\{sign}" for sign in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}"}
    | {"Δ": r"$\Delta$", "±": r"$\pm$", "\N{EN DASH}": "--", TICK: r"\checkmark", CROSS: r"$\times$"}
    | _GREEK
)
_MARKS = {"†": r"\dagger", "‡": r"\ddagger", "§": r"\S", "¶": r"\P"}


def as_latex(table: PaperTable) -> str:
    """Frames the table with its notes below. One that is wider than the line is scaled down to fit."""
    width = len(table.lead) + sum(len(headings) for _, headings in table.groups)
    columns = ("l" if table.lead[0] == "Method" else "c") + "c" * (width - 1)
    body = []
    for title, lines in table.blocks.items():
        body += [r"\midrule", rf"\multicolumn{{{width}}}{{@{{}}l}}{{\emph{{{_escaped(title)}}}}} \\"]
        body += [_line(*map(_cell, line)) for line in lines]
    return "\n".join(
        [
            r"% Needs \usepackage{booktabs,graphicx}. \input it in a table, or in a table* if it is wide.",
            r"% Bold is the best value of its column in its block.",
            r"\begingroup\footnotesize\setlength{\tabcolsep}{3pt}\providecommand{\checkmark}{$\surd$}%",
            rf"\sbox0{{\begin{{tabular}}{{@{{}}{columns}@{{}}}}",
            r"\toprule",
            *_head(table),
            *body,
            r"\bottomrule",
            r"\end{tabular}}%",
            r"\ifdefined\resizebox\ifdim\wd0>\linewidth\sbox0{\resizebox{\linewidth}{!}{\usebox0}}\fi\fi",
            r"\sbox2{\parbox[t]{\wd0}{\scriptsize\raggedright",
            *(_marks((mark,) if mark else ()) + _escaped(note) for mark, note in table.notes),
            r"}}%",
            r"\mbox{\vtop{\box0\kern3pt\box2}}\endgroup",
            "",
        ]
    )


def _head(table: PaperTable) -> Iterator[str]:
    titles, rules, first = [], [], len(table.lead) + 1
    for title, headings in table.groups:
        name = _escaped(title.text) + _marks(title.marks)
        stacked = rf"\shortstack{{{name}\\\scriptsize {_escaped(title.small)}}}" if title.small else name
        titles.append(rf"\multicolumn{{{len(headings)}}}{{c}}{{{stacked}}}")
        rules.append(rf"\cmidrule(lr){{{first}-{first + len(headings) - 1}}}")
        first += len(headings)
    # Long headings would make each column of ticks far wider than its marks.
    lead = [name if name == "Method" else rf"{{\scriptsize {_escaped(name)}}}" for name in table.lead]
    yield _line(*[""] * len(lead), *titles)
    yield "".join(rules)
    yield _line(*lead, *(_escaped(each) for _, headings in table.groups for each in headings))


def _cell(cell: Text) -> str:
    text = f"${cell.text}$" if re.fullmatch(r"[-+]\d+\.\d", cell.text) else _escaped(cell.text)
    text = rf"\textbf{{{text}}}" if cell.is_bold else rf"\quad {text}" if text.startswith("+ ") else text
    text += rf"{{\scriptsize{_escaped(cell.small)}}}" if cell.small else ""
    return text + _marks(cell.marks) + (rf"~\cite{{{cell.cite}}}" if cell.cite else "")


def _marks(marks: tuple[str, ...]) -> str:
    return f"$^{{{','.join(_MARKS.get(mark, mark) for mark in marks)}}}$" if marks else ""


def _line(*cells: str) -> str:
    return " & ".join(cells) + r" \\"


def _escaped(text: str) -> str:
    """Makes any text print as it is. Greek letters and one-letter settings, such as K, become symbols."""
    plain = re.sub("-(?=-)", "-\0", " ".join(printable(text).split())).translate(_ESCAPES).replace("\0", "{}")
    return re.sub(r"(?<=[( ])([A-Za-z])=", r"$\1$=", plain)
