"""Writes the cells of a paper's table, and the notes that say how its scores were made."""

import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gcdbench.core.errors import InputError
from gcdbench.data.report import DATA_WARNINGS
from gcdbench.results.baselines import Baseline
from gcdbench.results.conditions import as_text
from gcdbench.results.continual import is_continual, subset_titles
from gcdbench.results.labels import natural_order, symbol
from gcdbench.results.leaderboard import BUDGET, Leaderboard, is_without_addons
from gcdbench.results.marks import meaning
from gcdbench.results.paper import ticks
from gcdbench.results.paper.contents import Contents, Entry
from gcdbench.results.paper.notes import Marks, notes_on
from gcdbench.results.paper.table import NO_SCORE, Group, PaperTable, Text, score_cell, with_best_in_bold
from gcdbench.results.published import components_of
from gcdbench.results.render.numbers import FEWER_PAIRS, is_significant, points, signed
from gcdbench.results.rows import Row
from gcdbench.results.significance import ALPHA
from gcdbench.store.records import SUBSETS, QuotedScore


class Style(NamedTuple):
    """The options of `gcdbench.leaderboard` that only a paper's table has."""

    differences: bool = False
    ticks: bool = False
    deviations: bool = True


def paper_table(
    board: Leaderboard, style: Style, *, published: bool, always: bool = False
) -> PaperTable | None:
    """Returns the table if an option or the config asks for one, or else only with `always`."""
    if not (always or published or style != Style() or board.layout.rows or board.layout.datasets):
        return None
    contents = Contents(board, published=published)
    if contents.entries:
        return _Writer(contents, style, published=published).table()
    if not always:
        return None
    if not any(map(board.counts, board.rows)):
        raise InputError("Newer work has replaced all of these rows. Add --include-replaced to show them.")
    raise InputError(f"table: no row fits {', '.join(contents.unmatched)}. Change the config's `table`.")


class _Writer:
    def __init__(self, contents: Contents, style: Style, *, published: bool) -> None:
        self.contents, self.board, self.style, self.published = contents, contents.board, style, published
        self.rows, entries = contents.rows, contents.entries
        self.unequal = self.board.unequal_among(self.rows)
        self.compared = [row for row in self.rows if style.differences and row in self.board.baselines]
        self.marks, self.kinds = Marks(), {is_continual(row.settings) for row in self.rows}
        # A static score and a continual one have no meaningful mean.
        self.has_average = len(contents.datasets) > 1 and len(self.kinds) < 2
        self.has_gaps = self.board.reproduces or (published and True in self.kinds)
        self.switches = ticks.switches_in(entry.label for entry in entries if style.ticks)
        names = (name for entry in entries if style.ticks for name in self._ticked(entry))
        self.ticks = ticks.in_column_order(names, self.switches)
        self.is_renamed = any(name for name, _ in self.board.layout.rows)
        rests = {ticks.remainder(entry.label, self.switches) for entry in entries}
        self.has_names = not self.ticks or self.is_renamed or len(rests) > 1
        self.shared_name = [] if self.has_names else list(rests)

    def table(self) -> PaperTable:
        groups, further = [], ["Δ"] * bool(self.compared) + ["Published", "Gap"] * self.has_gaps
        for dataset in self.contents.datasets.values():
            about = sorted({name for row in dataset.rows for name in row.warnings} & {*DATA_WARNINGS})
            title = Text(dataset.title, dataset.details, self.marks.of_notes(map(meaning, about)))
            subsets = subset_titles(is_continual(row.settings) for row in dataset.rows)
            groups.append(Group(title, [*subsets.values(), *further]))
        groups += [Group(Text("Average"), list(subset_titles(self.kinds).values()))] * self.has_average
        blocks = {
            ", ".join([*self.shared_name, title]): with_best_in_bold(list(self._block(entries)))
            for title, entries in self.contents.blocks.items()
        }
        notes = self.marks.after([*self._method_notes(), *self._published_notes()])
        return PaperTable(["Method"] * self.has_names + self.ticks, groups, blocks, notes)

    def _block(self, entries: Sequence[Entry]) -> Iterator[list[Text]]:
        above = ""
        for entry in entries:
            marks = {key: self._marks(score, entry) for key, score in entry.scores.items()}
            # A mark stands by the name if it holds on every dataset, and otherwise by its score.
            common = tuple(mark for mark in min(marks.values()) if all(mark in own for own in marks.values()))
            name, *cells = self._lead(entry, above)
            above = entry.name[0] if len(entry.name) == 1 or above == entry.name[0] else ""
            means = []
            for key in self.contents.datasets:
                row = score if isinstance(score := entry.scores.get(key), Row) else None
                line = self.board.lines[row] if row else dict(score) if isinstance(score, QuotedScore) else {}
                spreads = line if self.style.deviations else {}
                first, *others = (score_cell(line.get(each), spreads.get(f"{each}_sd")) for each in SUBSETS)
                own = tuple(mark for mark in marks.get(key, ()) if mark not in common)
                cells += [first._replace(marks=own), *others, *self._beside(row)]
                means.append([line.get(subset) for subset in SUBSETS])
            for values in zip(*means, strict=True) if self.has_average else ():
                cells.append(score_cell(None if None in values else statistics.fmean(values)))
            yield [name._replace(marks=common), *cells]

    def _beside(self, row: Row | None) -> Iterator[Text]:
        """The difference from the baseline, and the published All with the gap to it."""
        line = self.board.lines[row] if row else {}
        if self.compared and line.get("delta") is None:
            yield Text()
        elif self.compared:
            marks = self.marks.of_notes([FEWER_PAIRS] if line["unpaired_runs"] else [])
            yield Text(signed(line["delta"]), marks=("*",) * is_significant(line, "all") + marks)
        if self.has_gaps and row and (found := self.board.published.beside(row)):
            yield Text(points(found[0].score.all or 0), marks=self.marks.of_quote(found[0].score))
            yield Text(NO_SCORE if found[0].gap is None else signed(found[0].gap))
        elif self.has_gaps:
            yield from [Text(NO_SCORE)] * 2

    def _ticked(self, entry: Entry) -> list[str]:
        return ticks.ticked(entry.label, entry.rows[0].settings if entry.rows else {}, self.switches)

    def _lead(self, entry: Entry, above: str) -> list[Text]:
        name = " + ".join(entry.name)
        if self.ticks and not self.is_renamed:
            name = ticks.remainder(entry.label, self.switches)
        elif entry.name[1:] and entry.name[0] == above:
            name = " + ".join(["", *entry.name[1:]]).strip()
        citations = self.board.published.citations if self.board.layout.published else {}
        cite = citations.get(components_of(next(iter(entry.scores.values()))), "")
        present, absent = self._ticked(entry), ticks.CROSS if entry.label.ffn else NO_SCORE
        own = [Text(ticks.TICK if each in present else absent) for each in self.ticks]
        return [Text(name, cite=cite)] * self.has_names + own

    def _marks(self, score: Row | QuotedScore, entry: Entry) -> tuple[str, ...]:
        if isinstance(score, QuotedScore):
            return self.marks.of_quote(score)
        return self.marks.of_notes(notes_on(score, " ".join(entry.name), self.unequal.get(score, ())))

    def _method_notes(self) -> Iterator[str]:
        datasets = self.contents.datasets.values()
        images = "; ".join(own.heading.scored + f" of {own.title}" * (len(datasets) > 1) for own in datasets)
        runs = sorted({len(row.records) for row in self.rows if row.records and not row.missing})
        over = f"{runs[0]} to {runs[-1]} " if len(runs) > 1 else f"{runs[0]} " if runs else ""
        pooled = " and ".join(map(symbol, sorted({axis for row in self.rows for axis in row.pooled})))
        over += f"runs, with equal weight for each {pooled}" if pooled else "seed" + "s" * (runs != [1])
        spread = " ± standard deviation" * (self.style.deviations and runs != [1])
        yield f"Accuracy (%) on {images}: mean{spread} over {over}."
        if tuned := {symbol(path) for row in self.rows for path in row.settings.get("selection.over", ())}:
            yield f"Validation on the labelled images chose {', '.join(sorted(tuned))}."
        if self.compared:
            against = dict.fromkeys(_baseline_words(self.board.baselines[row]) for row in self.compared)
            units = dict.fromkeys(symbol(self.board.lines[row]["unit"]) for row in self.compared)
            yield (
                f"Δ: gain in All over {' or '.join(against)}; * p < {ALPHA} in a t-test paired by "
                f"{' or '.join(units)}, with Holm's correction."
            )
        if left_out := sum(not self.board.counts(row) for row in self.board.rows):
            yield f"{left_out} replaced row{'s are' if left_out > 1 else ' is'} left out."
        if self.contents.unmatched:
            yield f"The table has nothing for: {', '.join(self.contents.unmatched)}."

    def _published_notes(self) -> Iterator[str]:
        if not self.marks.sources:
            yield from ["No published score fits these datasets and methods."] * self.published
            return
        trained = [row.settings for row in self.rows if row.trains]
        values = {
            path: sorted({str(own[path]) for own in trained if path in own}, key=natural_order)
            for path in BUDGET
        }
        if budget := [f"{symbol(path)}={' or '.join(own)}" for path, own in values.items() if own]:
            yield f"Our runs have {', '.join(budget)}."
        found = [own for row in self.rows for own in self.board.published.beside(row)[:1]]
        if departures := dict.fromkeys(symbol(path) for own in found for path in own.departures):
            yield f"Some depart from their published recipes in {', '.join(departures)}."
        yield from ["Gap: our All minus the published one."] * self.has_gaps


def _baseline_words(baseline: Baseline) -> str:
    settings = baseline.row.settings
    if baseline.keys == ("method.name",):
        return baseline.row.titles.get(f"method {settings['method.name']}", settings["method.name"])
    if is_without_addons(baseline) or (baseline.keys, settings["ffn.name"]) == (("ffn.name",), "standard"):
        return "the base method"
    return as_text({path: (settings[path],) for path in baseline.keys})
