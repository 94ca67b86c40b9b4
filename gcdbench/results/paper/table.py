"""A paper's table as plain text, which each format escapes for itself."""

from typing import NamedTuple

from gcdbench.results.render.numbers import points

NO_SCORE = "\N{EN DASH}"


class Text(NamedTuple):
    """One cell."""

    text: str = ""
    small: str = ""
    """A score's deviation, or a dataset's details."""
    marks: tuple[str, ...] = ()
    cite: str = ""
    is_score: bool = False
    is_bold: bool = False

    def __str__(self) -> str:
        marks = f"[{','.join(self.marks)}]" if self.marks else ""
        return " ".join(filter(None, [self.text, self.small, marks]))


class Group(NamedTuple):
    """The columns of one dataset, or of the average."""

    title: Text
    headings: list[str]


class PaperTable(NamedTuple):
    lead: list[str]
    """The headings of the names and of the ticks."""
    groups: list[Group]
    blocks: dict[str, list[list[Text]]]
    notes: list[tuple[str, str]]
    """Each note's mark, which may be empty, and its text."""

    def plain_notes(self) -> list[str]:
        return [f"[{mark}] {note}" if mark else note for mark, note in self.notes]


def score_cell(mean: float | None, deviation: float | None = None) -> Text:
    if mean is None:
        return Text(NO_SCORE)
    return Text(points(mean), "" if deviation is None else f"±{points(deviation)}", is_score=True)


def with_best_in_bold(lines: list[list[Text]]) -> list[list[Text]]:
    """Every score of a column competes, as it is printed, whatever its marks."""
    scores = [[float(cell.text) for cell in column if cell.is_score] for column in zip(*lines, strict=True)]
    best = [points(max(own)) if len(own) > 1 else None for own in scores]
    return [
        [cell._replace(is_bold=cell.text == top) for cell, top in zip(line, best, strict=True)]
        for line in lines
    ]
