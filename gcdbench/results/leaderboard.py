"""Builds the leaderboard: one row for each configuration, ranked and compared with its baseline."""

import bisect
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from gcdbench.config.protocol import Protocol
from gcdbench.core.errors import InputError
from gcdbench.core.files import write_table
from gcdbench.core.settings import varying
from gcdbench.results.baselines import Baseline, Unpaired, find_baselines
from gcdbench.results.conditions import as_text, listed, read_conditions, satisfies, setting_named
from gcdbench.results.continual import FORGETTING, is_continual, stage_measures, subset_titles
from gcdbench.results.headings import headings_of
from gcdbench.results.labels import Label, label_rows, natural_order
from gcdbench.results.pooling import pool_rows
from gcdbench.results.published import Comparison, PublishedScores
from gcdbench.results.rows import SHORT_NAMES, Row
from gcdbench.results.runs import Runs, training_seconds
from gcdbench.results.significance import compare, paired
from gcdbench.store.integrity import lock_of
from gcdbench.store.records import SUBSETS, OutputFolder, RunRecord

FORMAT = 1
DIAGNOSTICS = ("entropy", "log_rank")
_DIFFERENCE = ("delta", "delta_low", "delta_high", "p_holm")
BUDGET = {
    "training.epochs": "Epochs",
    "continual.epochs": "Later epochs",
    "backbone.trained_blocks": "Blocks",
    "training.precision": "Precision",
    "training.lr": "LR",
    "training.backbone_lr_scale": "Backbone LR scale",
}
"""Settings whose defaults differ, and can explain a gap alone, with their headings."""
_HAVE_OTHER_COLUMNS = {
    *SHORT_NAMES.values(),
    "selection.over",
    "selection.candidates",
    "selection.search",
    "addons",
    "extends",
}


def difference_column(name: str, subset: str) -> str:
    return name if subset == "all" else f"{subset}_{name}"


class Leaderboard:
    """The rows of some runs. The options are those of `gcdbench.leaderboard`."""

    def __init__(
        self,
        runs: Runs,
        baseline: Iterable[str] = (),
        *,
        where: Iterable[str] = (),
        pool: Iterable[str] = (),
        include_replaced: bool = False,
    ) -> None:
        self.runs, self.layout, self.include_replaced = runs, runs.layout, include_replaced
        rows, shown = _chosen_rows(runs.rows, where, pool)
        # A baseline may be a row that `where` hides, so that filtering never loses a difference.
        baselines, unpaired = find_baselines(list(filter(self.counts, rows)), baseline)
        for row in rows:
            other = baselines[row].row if row in baselines else row
            differs = any(
                other.settings.get(axis) != row.settings.get(axis) for axis in other.pooled if row.pooled
            )
            if differs or (row.lacks_pooled_values and row in unpaired):
                unpaired[row] = Unpaired(f"no baseline has the same values of {' and '.join(row.pooled)}")
                baselines.pop(row, None)
        self.baselines = {row: baselines[row] for row in shown if row in baselines}
        self.unpaired = {row: unpaired[row] for row in shown if row in unpaired}

        groups = _by_protocol(shown)
        self.headings = headings_of(groups)
        self.groups = {protocol: groups[protocol] for protocol in self.headings}
        """The rows of each protocol. A row without views, such as `frozen`, may be in several."""
        self.home = _homes(self.groups)
        """The protocol under which each row is listed."""
        self.names = self._names(rows)
        self.rows = [row for protocol in self.groups for row in self._in_order(protocol)]
        self.reproduces = any(row.settings.get("recipe", "default") != "default" for row in self.rows)
        """Whether some row asked for a paper's settings. Every row then has its published score beside it."""
        kinds = {is_continual(row.settings) for row in self.rows}
        self.titles = subset_titles(kinds)
        """The heading of each of the three scores."""
        self.compared = [*SUBSETS, *[FORGETTING] * (True in kinds)]
        """The scores that have paired differences."""
        self.unequal = {
            row: [path for path in paths if path not in dict(self.names[row].settings)]
            for row, paths in self.unequal_among(self.rows).items()
        }
        """The settings that make a row's comparisons unequal, and that its name does not state."""

    @cached_property
    def published(self) -> PublishedScores:
        return PublishedScores(self.layout)

    def counts(self, row: Row) -> bool:
        """Tells whether a row takes part in ranks, pairs and papers' tables."""
        return self.include_replaced or not row.replaced

    def labels(self, rows: Sequence[Row], always: Iterable[str] = ()) -> dict[Row, Label]:
        """Labels rows by what tells them apart within their protocols."""
        # Rows that count come first, so that they get the labels without a number.
        ordered = sorted(rows, key=lambda row: bool(row.replaced))
        groups = [(self.home.get(row, row.protocol), bool(row.replaced)) for row in ordered]
        labels = label_rows(ordered, groups, always)
        return {
            row: replace(label, note=f"{label.note} (replaced)".strip()) if row.replaced else label
            for row, label in zip(ordered, labels, strict=True)
        }

    def unequal_among(self, shown: Sequence[Row]) -> dict[Row, list[str]]:
        """Finds the settings of `BUDGET` that differ within each row's protocol, baselines included.

        A setting is left out for a row if validation chose it.
        """
        unequal: dict[Row, list[str]] = {}
        counted = {row for row in shown if row.trains and self.counts(row)}
        for members in self.groups.values():
            rows = [row for row in members if row in counted]
            baselines = [own.row for row in rows if (own := self.baselines.get(row)) and own.row.trains]
            paths = [
                path for path in BUDGET if len({each.settings.get(path) for each in (*rows, *baselines)}) > 1
            ]
            unequal |= {row: [path for path in paths if path not in row.tuned] for row in rows}
        return unequal

    @cached_property
    def lines(self) -> dict[Row, dict[str, Any]]:
        """Each row's cells by their column. Every format shows these rounded values, so all agree."""
        records = [row.records[0] for row in self.rows if row.records]
        metrics = list(dict.fromkeys(name for record in records for name in record.metrics))
        others = {
            path for row in self.rows for path in (*row.settings.get("selection.over", ()), *row.pooled)
        }
        others |= {path for row in self.rows for path, _ in self.names[row].settings}
        others |= set(varying(row.settings for row in self.rows))
        others |= {path for paths in self.unequal.values() for path in paths}
        # Its default depends on the backbone, so a reader could not otherwise tell how the units started.
        others |= {"ffn.init" for row in self.rows if "ffn.init" in row.settings}
        columns = sorted(others - _HAVE_OTHER_COLUMNS)
        plugins = {row: _plugin_digests(row) for row in self.rows}
        edited = sorted(varying(plugins.values()))
        ranks, differences, stages = self._ranks(), self._differences(), stage_measures(self.rows)
        return {
            row: {column: row.settings.get(path) for column, path in SHORT_NAMES.items()}
            | {"select": _how_chosen(row.settings)}
            | {path: row.settings.get(path) for path in columns}
            | {column: plugins[row].get(column) for column in edited}
            | {"seeds": len(row.records)}
            | {column: value for subset in SUBSETS for column, value in _spread(subset, row, _score).items()}
            | {"rank": ranks.get(row)}
            | (_beside_published(self.published.beside(row)) if self.reproduces else {})
            | differences[row]
            | _summary(row, metrics)
            | {
                column: value
                for name, own in stages.items()
                for column, value in _spread(name, row, own).items()
            }
            | self._description(row)
            for row in self.rows
        }

    @cached_property
    def table(self) -> pd.DataFrame:
        """The lines as a table. The records that were left out as damaged are listed in its `attrs`."""
        # Objects first, because a column of whole numbers with gaps would otherwise turn into floats.
        table = pd.DataFrame(list(self.lines.values()), dtype=object)
        means = [
            name.removesuffix("_sd") for name in table.columns if name.endswith("_sd") and "." not in name
        ]
        floats = [*means, *(f"{name}_sd" for name in means), "seconds"]
        floats += [difference_column(name, subset) for name in _DIFFERENCE for subset in self.compared]
        floats += ["published_all", "gap"] * self.reproduces
        whole = [
            name
            for name in ("seeds", "seeds_asked", "kept_seeds", "trained_parameters", "format")
            if table[name].notna().all()
        ]
        table = table.astype(dict.fromkeys(floats, float) | dict.fromkeys(whole, int))
        table.attrs |= {"damaged": self.runs.damaged, "titles": self.titles}
        return table

    def _names(self, rows: Sequence[Row]) -> dict[Row, Label]:
        """The evaluator is part of a score, so it is named unless all rows have the same."""
        evaluators = {row.settings["evaluator.name"] for row in self.home} - {"imported"}
        labels = self.labels(rows, ["evaluator.name"] if len(evaluators) > 1 else [])
        has_variants = any(label.ffn not in ("", "standard") for label in labels.values())
        return {
            row: replace(
                label,
                ffn=label.ffn if has_variants else "",
                settings=tuple(pair for pair in label.settings if pair != ("evaluator.name", "imported")),
            )
            for row, label in labels.items()
        }

    def _in_order(self, protocol: Protocol) -> list[Row]:
        """From the best to the worst, with each add-on under the row that it was added to."""

        def place(row: Row) -> tuple[Any, ...]:
            score = -round(row.mean("all") or 0, 9)
            return (
                not self.counts(row),
                not row.records,
                _has_collapsed(row),
                score,
                natural_order(self.names[row]),
                row.key,
            )

        rows = sorted((row for row in self.groups[protocol] if self.home[row] == protocol), key=place)
        below = defaultdict(list)
        for row in rows:
            if (baseline := self.baselines.get(row)) and is_without_addons(baseline):
                below[baseline.row if self.home.get(baseline.row) == protocol else None].append(row)
        nested = {row for top, own in below.items() if top for row in own}
        return [each for row in rows if row not in nested for each in (row, *below[row])]

    def _ranks(self) -> dict[Row, int]:
        """Ranks the rows within each protocol. Equal means share a rank."""
        ranks: dict[Row, int] = {}
        for protocol, rows in self.groups.items():
            means = {
                row: -round(mean, 9)
                for row in rows
                if self.counts(row) and not _has_collapsed(row) and (mean := row.mean("all")) is not None
            }
            ordered = sorted(means.values())
            ranks |= {
                row: 1 + bisect.bisect_left(ordered, mean)
                for row, mean in means.items()
                if self.home[row] == protocol
            }
        return ranks

    def _differences(self) -> dict[Row, dict[str, Any]]:
        columns = [difference_column(name, subset) for subset in self.compared for name in _DIFFERENCE]
        empty = dict.fromkeys(
            ["baseline", "paired_seeds", *columns, "seeds_needed", "unit", "paired_units", "unpaired_runs"]
        )
        cells: dict[Row, dict[str, Any]] = {row: dict(empty) for row in self.rows}
        for subset in self.compared:
            pairs = {
                row: paired(row.scores(subset), own.row.scores(subset)) for row, own in self.baselines.items()
            }
            results = compare([each.differences for each in pairs.values()])
            for (row, own), found in zip(pairs.items(), results, strict=True):
                p = None if found.p_holm is None else float(f"{found.p_holm:.4g}")
                values = (*map(_rounded, (found.delta, found.low, found.high)), p)
                cells[row] |= zip(
                    (difference_column(name, subset) for name in _DIFFERENCE), values, strict=True
                )
                if subset == "all":
                    cells[row] |= {
                        "baseline": self.baselines[row].conditions,
                        "paired_seeds": own.runs,
                        "seeds_needed": found.seeds_needed,
                        "unit": "seed" if own.by_seed else " and ".join(row.pooled),
                        "paired_units": len(own.differences),
                        "unpaired_runs": own.left_out if own.differences else None,
                    }
        return cells

    def _description(self, row: Row) -> dict[str, Any]:
        heading, baseline = self.headings[self.home[row]], self.baselines.get(row)
        unpaired = self.unpaired.get(row)
        if (
            baseline
            and row.scores("all")
            and not paired(row.scores("all"), baseline.row.scores("all")).differences
        ):
            unpaired = Unpaired("its baseline has no finished run with the same seed")
        return {
            "addons": row.settings["addons"],
            "name": self.names[row].text(brief=True),
            "protocol": str(heading),
            "scored": heading.scored,
            "baseline_name": baseline and self.names[baseline.row].text(brief=True),
            "unpaired": unpaired and unpaired.reason,
            "tied_baselines": (unpaired and unpaired.tied) or None,
            "unequal": " ".join(self.unequal.get(row, ())),
            "addition": self.names[row].addition(),
            "select_over": " ".join(row.settings.get("selection.over", ())),
            "hashes": " ".join(record.hash for record in row.records),
            "format": FORMAT,
        }


def write_csv(table: pd.DataFrame, path: Path) -> None:
    cells = table.astype(object).where(table.notna(), None)
    write_table(path, list(table.columns), cells.itertuples(index=False, name=None))


def update_csv(folder: OutputFolder) -> pd.DataFrame | None:
    """Rewrites a folder's `leaderboard.csv`, and returns its table. A folder without runs has none."""
    # The lock keeps another command that shares the folder from writing an older table over this one.
    with lock_of(folder.leaderboard):
        if not (runs := Runs.read([folder.root])).records:
            folder.leaderboard.unlink(missing_ok=True)
            return None
        write_csv(table := Leaderboard(runs).table, folder.leaderboard)
    return table


def _chosen_rows(
    rows: Sequence[Row], where: Iterable[str], pool: Iterable[str]
) -> tuple[list[Row], list[Row]]:
    """Returns all rows after pooling, and those of them that `where` shows."""
    conditions = read_conditions(where, rows, "--where")
    axes = list(dict.fromkeys(setting_named(key, rows, "--pool") for key in listed(pool)))
    on_axes = {path: values for path, values in conditions.items() if path in axes}
    others = {path: values for path, values in conditions.items() if path not in axes}
    rows = [row for row in rows if satisfies(row, on_axes)]
    rows = pool_rows(rows, axes) if axes else rows
    if not (shown := [row for row in rows if satisfies(row, others)]):
        raise InputError(f"--where: no row has {as_text(conditions)} together. Give fewer conditions.")
    return rows, shown


def _by_protocol(rows: Sequence[Row]) -> dict[Protocol, list[Row]]:
    groups: defaultdict[Protocol, list[Row]] = defaultdict(list)
    for row in (row for row in rows if row.protocol.views):
        groups[row.protocol].append(row)
    with_views = list(groups)
    for row in (row for row in rows if not row.protocol.views):
        for protocol in [each for each in with_views if not each.differences(row.protocol)] or [row.protocol]:
            groups[protocol].append(row)
    return dict(groups)


def _homes(groups: Mapping[Protocol, Sequence[Row]]) -> dict[Row, Protocol]:
    """A row that is ranked in several protocols is listed once, in the one with the most rows."""
    homes: dict[Row, Protocol] = {}
    for protocol in sorted(groups, key=lambda protocol: -len(groups[protocol])):
        homes = dict.fromkeys(groups[protocol], protocol) | homes
    return homes


def _summary(row: Row, metrics: Sequence[str]) -> dict[str, Any]:
    records = row.records
    summary: dict[str, Any] = _spread("class_count", row, lambda record, _: record.class_count.value)
    summary["class_count_origin"] = records[0].class_count.origin if records else None
    summary |= _spread("class_count_error", row, lambda record, _: record.class_count.error)
    for name in metrics:
        summary |= _spread(name, row, lambda record, name: record.metrics.get(name))
    for name in DIAGNOSTICS:
        summary |= _spread(name, row, lambda record, name: record.diagnostics.get(name))
    return summary | {
        "seeds_asked": len(records) + len(row.missing),
        "kept_seeds": row.kept,
        "trained_parameters": records[0].trained_parameters if records and not row.is_imported else None,
        "seconds": _rounded(row.mean_of(training_seconds)),
        "warnings": " ".join(row.warnings),
    }


def is_without_addons(baseline: Baseline) -> bool:
    return baseline.keys[0] == "addons" and not baseline.row.settings["addons"]


def _beside_published(found: Sequence[Comparison]) -> dict[str, Any]:
    values = next(((own.score.all, own.gap, own.score.source, own.note) for own in found), (None,) * 4)
    return dict(zip(("published_all", "gap", "published_source", "published_note"), values, strict=True))


def _has_collapsed(row: Row) -> bool:
    return "collapsed" in row.warnings


def _score(record: RunRecord, subset: str) -> float | None:
    return getattr(record.scores, subset, None)


def _plugin_digests(row: Row) -> dict[str, str]:
    """Names the version of each plugin in `DIR/plugins`, under a column such as `method.code`."""
    named = (
        (*key.split(" "), digest)
        for each in row.records[:1]
        for key, digest in each.code.items()
        if " " in key
    )
    return {f"{f'addons.{name}' if kind == 'addon' else kind}.code": digest for kind, name, digest in named}


def _how_chosen(settings: Mapping[str, Any]) -> str | None:
    if over := settings.get("selection.over"):
        how = settings.get("selection.search") or "validation"
        return f"{how}: best of {settings['selection.candidates']} in {' '.join(over)}"
    return "candidate" if "validation.split_seed" in settings else None


def _rounded(value: float | None) -> float | None:
    return None if value is None else round(value, 2) + 0.0  # adding zero turns -0.0 into 0.0


def _spread(
    name: str, row: Row, measure: Callable[[RunRecord, str], float | None]
) -> dict[str, float | None]:
    """Returns the mean and the sample standard deviation. `statistics.stdev` is too slow for large grids."""
    known = [value for record in row.records if (value := measure(record, name)) is not None]
    if not known:
        return {name: None, f"{name}_sd": None}
    centre = statistics.fmean(known)
    mean = row.mean_of(lambda record: measure(record, name)) if row.pooled else centre
    deviation = math.dist(known, [centre] * len(known)) / math.sqrt(len(known) - 1) if known[1:] else None
    return {name: _rounded(mean), f"{name}_sd": _rounded(deviation)}
