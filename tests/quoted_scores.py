"""Compares the scores that a page quotes with the rows of the kept leaderboards.

A table follows a comment, `<!-- leaderboard: NAME COLUMN=VALUE --baseline=KEY=VALUE -->`, in which only the
name is required. Each of its scores must be that of the one row which meets all of these conditions:

- those of the comment;
- those in the table's row, to the left of the score: a word in backticks is one of the row's settings,
  `K = 4`, `<!-- K=4 -->` and a 4 under the heading `K` name one, and `addons=none` means an empty one;
- those of the nearest heading, at the score or to its left, that is a word in backticks or holds a comment.

Elsewhere a score or a difference has such a comment directly after it, with `subset=known` unless it is All.
"""

import re
from functools import cache

import gcdbench
from gcdbench.results.render.numbers import difference_text, p_text, score_text
from support import ROOT

MARKER = r"<!-- leaderboard: ([^>]*?) -->"
SCORE = r"\d+\.\d ± \d+\.\d"
DIFFERENCE = r"[-+]?\d+\.\d \[[^\]]*\]"
NUMBER = r"[-+]?\d+\.\d+"
SUBSETS = {"Known": "known", "Novel": "novel", "Old": "known", "New": "novel", "Forgetting": "forgetting"}
DIAGNOSTICS = {"Entropy": "entropy", "Log rank": "log_rank"}


def misquoted(page):
    """Returns a message for each score that is not its row's, or that is tied to no row."""
    page, faults = re.sub(r"(?s)```.*?```", "", page).replace("−", "-"), []

    def table(found):
        head, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in found[2].splitlines())
        for row in rows:
            faults.extend(row_faults(found[1].split(), head, row))

    def sentence(found):
        marker = found[2].split()
        subset = next((word for word in marker if word.startswith("subset=")), "subset=all")
        faults.extend(
            row_faults([word for word in marker if word != subset], [subset[7:].title()], [found[1]])
        )

    page = re.sub(rf"(?m)^{MARKER}\n\n?((?:\|.*\n)+)", table, page)
    page = re.sub(rf"({SCORE}|{DIFFERENCE})\s?{MARKER}", sentence, page)
    return faults + [f"{score} has no `leaderboard:` comment" for score in re.findall(SCORE, page)]


def row_faults(marker, head, cells):
    name, *words = marker
    rows = leaderboard(name, tuple(word[11:] for word in words if word.startswith("--baseline=")))
    conditions = [word for word in words if not word.startswith("--")]
    columns = {column.lower(): column for column in rows[0]}
    of_heading, quoted = [], []
    for heading, cell in zip(head, cells, strict=True):
        if re.fullmatch(r"`[^`]+`", heading) or "<!--" in heading:
            of_heading = conditions_in(heading)
        if reader := reader_of(heading, cell):
            quoted.append((cell, reader, conditions + of_heading))
        elif re.fullmatch(r"[\d.]+", cell) and heading.lower() in columns:
            conditions.append(f"{columns[heading.lower()]}={cell}")
        else:
            conditions += conditions_in(cell)
    for cell, reader, own in quoted:
        found = [row for row in rows if all(meets(row, each) for each in own)]
        if len(found) != 1:
            yield f"{cell}: {len(found)} rows of {name} have {own}"
        elif numbers(cell) != numbers(reader(found[0]))[: len(numbers(cell))]:
            yield f"{cell}: the row of {name} with {own} has {reader(found[0])}"


def reader_of(heading, cell):
    """Returns the function that gives a row's value for a cell, or None if the cell quotes no result."""
    subset = next((name for title, name in SUBSETS.items() if title in heading), "all")
    if not re.match(rf"[*<]*{NUMBER}", cell):
        return None
    if heading.startswith("Δ") or "[" in cell:
        return lambda row: difference_text(row, subset)
    if heading.split()[:1] == ["p"]:
        return lambda row: p_text(row, subset)
    if heading in DIAGNOSTICS:
        return lambda row: f"{row[DIAGNOSTICS[heading]]:.2f}"
    if "±" in cell or heading.startswith(("All", "Known", "Novel", "`")):
        return lambda row: score_text(row, subset)
    return None


def conditions_in(text):
    pairs = re.findall(r"([\w.]+) ?= ?([\w.-]+)", text.replace("η", "eta"))
    return [f"{key}={value}" for key, value in pairs] + re.findall(r"`([\w.-]+)`", text)


def meets(row, condition):
    def equal(value):
        return (str(value) or "none") == wanted or (isinstance(value, int | float) and f"{value:g}" == wanted)

    column, _, wanted = condition.rpartition("=")
    settings = [value for key, value in row.items() if key not in ("name", "baseline_name")]
    return equal(row.get(column)) if column else any(map(equal, settings))


def numbers(text):
    return [float(number) for number in re.findall(NUMBER, text)]


@cache
def leaderboard(name, baseline):
    return gcdbench.leaderboard(ROOT / "leaderboards" / name, baseline=baseline).to_dict("records")
