"""The footnotes of a paper's table, and their marks."""

from collections.abc import Iterable

from gcdbench.data.report import DATA_WARNINGS
from gcdbench.results.labels import symbol
from gcdbench.results.marks import MEANINGS, letters
from gcdbench.results.rows import PRECISION, Row
from gcdbench.store.records import QuotedScore

_SYMBOLS = "†‡§¶"
_LEAKS = {
    "training": "its code leaks hidden labels into training",
    "epoch": "its code chooses the epoch by hidden or test labels",
}
"""The meaning of each word in a published list's column `leak`."""


class Marks:
    """Gives each source of published scores a letter, and each other note a symbol."""

    def __init__(self) -> None:
        self.sources: dict[str, str] = {}
        self._notes: dict[str, str] = {}
        self._letters = letters()

    def of_notes(self, notes: Iterable[str]) -> tuple[str, ...]:
        return tuple(self._notes.setdefault(note, self._next_symbol()) for note in notes)

    def of_quote(self, score: QuotedScore) -> tuple[str, ...]:
        if score.source not in self.sources:
            self.sources[score.source] = next(self._letters)
        words = score.leak.split()
        leaks = [_LEAKS[word] for word in words] if set(words) <= _LEAKS.keys() else [f"leak: {score.leak}"]
        return self.sources[score.source], *self.of_notes(leaks)

    def after(self, notes: Iterable[str]) -> list[tuple[str, str]]:
        """Returns some notes that have no mark, and then all that have one."""
        return [
            *(("", note) for note in notes),
            *[("", "Letters mark published scores:")] * bool(self.sources),
            *((mark, f"{source}.") for source, mark in self.sources.items()),
            *((mark, f"{note[0].upper()}{note[1:]}.") for note, mark in self._notes.items()),
        ]

    def _next_symbol(self) -> str:
        count = len(self._notes)
        return _SYMBOLS[count] if count < len(_SYMBOLS) else str(count - len(_SYMBOLS) + 1)


def notes_on(row: Row, name: str, unequal: Iterable[str], *, about_data: bool = False) -> list[str]:
    """Gives a row's warnings, and those of its remarks and `unequal` settings that its name lacks."""
    asked = len(row.records) + len(row.missing)
    meanings = MEANINGS | {
        "missing-seeds": f"{len(row.records)} of {asked} seeds; the others failed or have not run",
        "mixed-precision": f"its seeds ran in {row.settings.get(PRECISION, '').replace(' ', ' and ')}",
    }
    notes = [meanings.get(each, each) for each in row.warnings if about_data or each not in DATA_WARNINGS]
    settings = (f"{symbol(path)}={row.settings[path]}" for path in unequal if path in row.settings)
    notes.append(", ".join(text for text in settings if text not in name))
    return [*filter(None, notes), *(words for words in row.remarks.values() if words not in name)]
