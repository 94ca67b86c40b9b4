"""Writes a leaderboard as a paper's table, with a line for each method and three columns for each dataset."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from gcdbench.core import registry
from gcdbench.data.report import DATA_WARNINGS
from gcdbench.results.baselines import Baseline
from gcdbench.results.conditions import as_text
from gcdbench.results.labels import Label, natural_order, symbol
from gcdbench.results.leaderboard import Leaderboard, is_without_addons
from gcdbench.results.marks import MEANINGS, may_be_best, meaning
from gcdbench.results.published import published_for
from gcdbench.results.render.numbers import is_missing, is_significant, points, signed
from gcdbench.results.render.tex import CROSS, TICK, Footnotes, escaped, fitted, tex_line, title_line
from gcdbench.results.rows import Row
from gcdbench.results.significance import ALPHA
from gcdbench.store.records import SUBSETS

_CONGCD_PARTS = ("Dominant", "Contextual", "Scheduler")
_PARTS_OF = {"consensus": _CONGCD_PARTS} | {
    f"consensus-no-{absent.lower()}": tuple(part for part in _CONGCD_PARTS if part != absent)
    for absent in _CONGCD_PARTS
}


@dataclass(frozen=True)
class Style:
    """The options of `gcdbench.leaderboard` that only LaTeX has."""

    differences: bool = False
    ticks: bool = False
    deviations: bool = True


class _Entry(NamedTuple):
    """One line of the table."""

    label: Label
    rows: dict[str, Row]
    """By the title of their dataset."""


def as_latex(board: Leaderboard, style: Style, *, published: bool) -> str:
    return _Table(board, style).text(published=published or board.reproduces)


class _Table:
    def __init__(self, board: Leaderboard, style: Style) -> None:
        self.board, self.style, self.footnotes = board, style, Footnotes()
        self.rows = list(filter(board.counts, board.rows))
        labels, kept = board.labels(self.rows), set(self.rows)
        self.labels = labels
        self.headings = {heading.data_title(): heading for heading in board.headings.values()}
        self.datasets: dict[str, list[Row]] = {}
        blocks: defaultdict[str, dict[Label, _Entry]] = defaultdict(dict)
        for protocol, heading in board.headings.items():
            for row in (row for row in board.groups[protocol] if row in kept):
                self.datasets.setdefault(heading.data_title(), []).append(row)
                entry = blocks[heading.model_title()].setdefault(labels[row], _Entry(labels[row], {}))
                entry.rows[heading.data_title()] = row
        self.blocks = {title: sorted(block.values(), key=_place) for title, block in blocks.items()}
        self.has_differences = style.differences and any(row in board.baselines for row in self.rows)

        entries = [entry for block in self.blocks.values() for entry in block]
        ticked = [_components(entry.label) for entry in entries] if style.ticks else []
        self.components = sorted({name for names, _ in ticked for name in names}, key=_component_place)
        self.has_names = not self.components or len({_remainder(entry.label) for entry in entries}) > 1
        self.lead = self.has_names + len(self.components)
        self.groups = [(title, len(SUBSETS) + self.has_differences) for title in self.datasets]
        self.groups += [("Average", len(SUBSETS))] * (len(self.datasets) > 1)
        self.width = self.lead + sum(size for _, size in self.groups)

    def text(self, *, published: bool) -> str:
        lines = [r"\toprule", *self._head()]
        for title, block in self.blocks.items():
            method = [] if self.has_names else [_remainder(block[0].label)]
            lines += [
                r"\midrule",
                title_line(self.width, ", ".join([*method, title])),
                *self._measured(block),
            ]
        lines += [*(self._published() if published else ()), r"\bottomrule"]
        return fitted("l" * self.has_names + "c" * (self.width - self.has_names), lines, self._notes())

    def _head(self) -> Iterator[str]:
        titles, rules, headings, first = [], [], [], self.lead + 1
        for title, size in self.groups:
            about = sorted(
                {name for row in self.datasets.get(title, ()) for name in row.warnings} & {*DATA_WARNINGS}
            )
            marks = self.footnotes.marks(map(meaning, about))
            name = self.headings[title].dataset_title if title in self.datasets else title
            details = title.removeprefix(name)
            stacked = rf"\shortstack{{{escaped(name)}{marks}\\\scriptsize {escaped(details)}}}"
            titles.append(rf"\multicolumn{{{size}}}{{c}}{{{stacked if details else escaped(name) + marks}}}")
            rules.append(rf"\cmidrule(lr){{{first}-{first + size - 1}}}")
            headings += [*(subset.title() for subset in SUBSETS), r"$\Delta$"][:size]
            first += size
        # Long headings would make each column of ticks far wider than its marks.
        components = [rf"{{\scriptsize {escaped(name)}}}" for name in self.components]
        yield tex_line(*[""] * self.lead, *titles)
        yield "".join(rules)
        yield tex_line(*["Method"] * self.has_names, *components, *headings)

    def _measured(self, block: Sequence[_Entry]) -> Iterator[str]:
        means = [self._means(entry) for entry in block]
        best = {}
        for place in {place for own in means for place in own}:
            rivals = [own[place] for own in means if place in own]
            if len(rivals) > 1:
                best[place] = max((float(points(mean)) for mean, allowed in rivals if allowed), default=None)

        above: tuple[str, ...] = ()
        for entry, own in zip(block, means, strict=True):
            cells = []
            for title, size in self.groups:
                row = entry.rows.get(title)
                for subset in SUBSETS:
                    mean, allowed = own.get((title, subset), (None, False))
                    is_best = (
                        mean is not None and allowed and float(points(mean)) == best.get((title, subset))
                    )
                    spread = self.board.lines[row][f"{subset}_sd"] if row else None
                    cells.append(self._score(mean, spread, is_best))
                # With several datasets a warning may apply to one alone, so its mark stands by that score.
                cells[-len(SUBSETS)] += self._marks(row) if row and len(self.datasets) > 1 else ""
                cells += [self._difference(row)] * (size > len(SUBSETS))
            parts = entry.label.parts()
            lead = self._lead(entry.label, stands_under=len(parts) > 1 and above == parts[:1])
            lead[0] += self._marks(*entry.rows.values()) if len(self.datasets) == 1 else ""
            above = parts if len(parts) == 1 else above
            yield tex_line(*lead, *cells)

    def _lead(self, label: Label, *, stands_under: bool) -> list[str]:
        if self.components:
            present = _components(label)[0]
            ticks = [TICK if name in present else CROSS if label.ffn else "--" for name in self.components]
            return [*[escaped(_remainder(label))] * self.has_names, *ticks]
        parts = list(map(escaped, label.parts()))
        return [" + ".join([r"\quad", *parts[1:]] if stands_under else parts)]

    def _means(self, entry: _Entry) -> dict[tuple[str, str], tuple[float, bool]]:
        """Gives each mean, and whether it may be bold. There is an average only over all the datasets."""
        means = {
            (title, subset): (mean, may_be_best(row.warnings))
            for title, row in entry.rows.items()
            for subset in SUBSETS
            if (mean := self.board.lines[row][subset]) is not None
        }
        for subset in SUBSETS:
            found = [means[title, subset] for title in self.datasets if (title, subset) in means]
            if len(found) == len(self.datasets) > 1:
                means["Average", subset] = (
                    statistics.fmean(mean for mean, _ in found),
                    all(ok for _, ok in found),
                )
        return means

    def _score(self, mean: float | None, deviation: float | None, is_best: bool) -> str:
        if mean is None:
            return "--"
        text = rf"\textbf{{{points(mean)}}}" if is_best else points(mean)
        shown = deviation is not None and self.style.deviations
        return text + (rf"{{\scriptsize$\pm${points(deviation or 0)}}}" if shown else "")

    def _difference(self, row: Row | None) -> str:
        if row is None or is_missing(delta := self.board.lines[row]["delta"]):
            return ""
        return f"${signed(delta)}{'^{*}' * is_significant(self.board.lines[row], 'all')}$"

    def _marks(self, row: Row) -> str:
        asked = len(row.records) + len(row.missing)
        seeds = f"{len(row.records)} of {asked} seeds; the others failed or have not run"
        warnings = (name for name in row.warnings if name not in DATA_WARNINGS)
        notes = [seeds if name == "missing-seeds" else MEANINGS.get(name, name) for name in warnings]
        unequal = ", ".join(
            f"{symbol(path)}={row.settings[path]}" for path in self.board.unequal.get(row, ())
        )
        return self.footnotes.marks([*notes, *filter(None, [unequal])])

    def _published(self) -> Iterator[str]:
        """Gives a line for each published score, with the gap of the best row that it belongs to."""
        lines, first = {}, 0
        for title, size in self.groups[: len(self.datasets)]:
            for row in sorted(self.datasets[title], key=lambda row: -(row.mean("all") or 0)):
                name = " + ".join(replace(self.labels[row], settings=(), note="").parts())
                for each in published_for(row):
                    cells = [""] * (self.width - self.lead)
                    cells[first : first + len(SUBSETS)] = (points(each.scores[subset]) for subset in SUBSETS)
                    cells[first] += "" if each.gap is None else rf" {{\scriptsize(${signed(each.gap)}$)}}"
                    if (key := (name, title, each.backbone, each.source)) not in lines:
                        mark = self.footnotes.marks(["; ".join(filter(None, [each.source, each.note]))])
                        backbone = vars(registry.get("backbone", each.backbone)).get("title", each.backbone)
                        lead = f"{escaped(name)}, {escaped(backbone)}{mark}"
                        lines[key] = tex_line(rf"\multicolumn{{{self.lead}}}{{@{{}}l}}{{{lead}}}", *cells)
            first += size
        if lines:
            yield from (
                r"\midrule",
                title_line(self.width, "Published, not ranked (measured minus published)"),
            )
            yield from lines.values()

    def _notes(self) -> list[str]:
        counts = [f"{self.headings[title].scored} of {title}" for title in self.datasets]
        images = self.headings[min(self.datasets)].scored if len(self.datasets) == 1 else "; ".join(counts)
        runs = sorted({len(row.records) for row in self.rows if row.records and not row.missing})
        pooled = {axis for row in self.rows for axis in row.pooled}
        over = f"{runs[0]} to {runs[-1]} " if len(runs) > 1 else f"{runs[0]} " if runs else ""
        over += (
            f"runs, pooled over {' and '.join(map(symbol, sorted(pooled)))}"
            if pooled
            else "seed" + "s" * (runs != [1])
        )
        spread = " ± standard deviation" * (self.style.deviations and runs != [1])
        notes = [f"Accuracy (%) on {images}: mean{spread} over {over}."]
        if any(row.tuned for row in self.rows):
            tuned = sorted(
                {symbol(path) for row in self.rows for path in row.settings.get("selection.over", ())}
            )
            notes.append(f"Validation on the labelled images chose {', '.join(tuned)}.")
        if self.has_differences:
            compared = [row for row in self.rows if row in self.board.baselines]
            against = " or ".join(
                dict.fromkeys(_baseline_words(self.board.baselines[row]) for row in compared)
            )
            units = " or ".join(dict.fromkeys(symbol(self.board.lines[row]["unit"]) for row in compared))
            notes.append(
                f"Δ: gain in All over {against}; * p < {ALPHA} in a t-test paired by {units}, with "
                "Holm's correction."
            )
        if left_out := len(self.board.rows) - len(self.rows):
            notes.append(f"{left_out} replaced row{'s are' if left_out > 1 else ' is'} left out.")
        return [*map(escaped, notes), *self.footnotes.texts()]


def _baseline_words(baseline: Baseline) -> str:
    settings = baseline.row.settings
    if baseline.keys == ("method.name",):
        return baseline.row.titles.get(f"method {settings['method.name']}", settings["method.name"])
    if is_without_addons(baseline) or (baseline.keys, settings["ffn.name"]) == (("ffn.name",), "standard"):
        return "the base method"
    return as_text({path: (settings[path],) for path in baseline.keys})


def _place(entry: _Entry) -> tuple[object, ...]:
    """Puts `frozen` first, each addition under its base method, and ablations before the full method."""
    label = entry.label
    base, *additions = label.parts()
    completeness = len(_PARTS_OF.get(label.ffn, ()))
    return (
        label.method != "frozen",
        natural_order(base),
        completeness,
        len(additions),
        natural_order(additions),
    )


def _components(label: Label) -> tuple[list[str], Label]:
    """Splits a label into the components that get a tick, and the rest."""
    names = list(
        _PARTS_OF.get(label.ffn, [] if label.ffn in ("", "standard") else [label.added("ffn", label.ffn)])
    )
    names += [label.added("method", label.method[len(label.extends) + 1 :])] if label.extends else []
    names += (label.added("addon", name) for name in label.addons)
    switches = {path: value == "True" for path, value in label.settings if value in ("True", "False")}
    names += [symbol(path) for path, is_on in switches.items() if is_on]
    rest = replace(
        label.without(switches.__contains__), method=label.extends or label.method, extends="", ffn=""
    )
    return names, rest


def _remainder(label: Label) -> str:
    """Names what the ticks do not show: the base method, and the settings of it and of its components."""
    rest = _components(label)[1]
    # The remarks of the components that are ticked must not get lost.
    remarks = tuple((f"method {rest.method}", words) for _, words in label.remarks)
    return replace(rest, addons=(), remarks=remarks).parts()[0]


def _component_place(name: str) -> tuple[object, ...]:
    order: Mapping[str, int] = {"MoE": 0} | {part: place for place, part in enumerate(_CONGCD_PARTS, 1)}
    return order.get(name, len(order)), natural_order(name)
