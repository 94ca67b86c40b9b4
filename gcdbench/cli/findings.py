"""Prints the results of `data`, `weights`, `discover` and `predict`."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from gcdbench.cli.output import counted, say, warn
from gcdbench.data.report import DATA_WARNINGS, DataReport
from gcdbench.discovery.findings import Findings

_NAMES_SHOWN = 5


def show_data(name: str, report: DataReport, export: Path | None) -> None:
    for line in report.summary:
        say(line)
    known, names = len(report.known_classes), list(report.known_classes)
    say(f"{name}{f' in {report.folder}' if report.folder else ''}")
    say(f"  Known classes: {known}{f' of {report.classes}' if report.classes else ''}")
    say(f"    {', '.join(names[:_NAMES_SHOWN] + ['...'] * (known > _NAMES_SHOWN))}")
    say(f"  Labelled:      {report.labelled:,}")
    if report.unlabelled_known is None:
        say(f"  Unlabelled:    {report.unlabelled:,}, with no true class")
    else:
        novel = report.unlabelled - report.unlabelled_known
        say(f"  Unlabelled:    {report.unlabelled:,} ({report.unlabelled_known:,} known, {novel:,} novel)")
    if report.held_out:
        say(f"  Held out:      {report.held_out:,}")
    if report.is_reference:
        say("This is the reference split.")
    for note in report.notes:
        say(note)
    if export:
        say(f"Wrote {export}")


def show_weights(files: Mapping[str, Sequence[Path]]) -> None:
    for name, paths in files.items():
        say(f"{name} is ready{''.join(f': {path}' for path in paths[:1])}")
        for path in paths[1:]:
            say(f"  and {path}")


def show_discovery(found: Findings, folder: Path) -> None:
    record = found.record
    _show_categories(found)
    if record.class_count.origin != "set":
        say(f"The count of {record.class_count.value} classes is a rough estimate. --classes sets it.")
    if record.spec["evaluator"].get("balance") is False:
        say("Cluster sizes were not evened out, as suits classes of very different sizes.")
    if record.scores:
        scores = ", ".join(
            f"{name.title()} {score:.1f}" for name, score in record.scores if score is not None
        )
        say(f"The labels of some images were hidden as a test. Accuracy on those: {scores}.")
    for name, warning in record.warnings.items():
        if name not in DATA_WARNINGS:
            warn(warning)
    if found.left_out:
        warn(f"{counted(len(found.left_out), 'image')} could not be used. See {folder / 'left-out.csv'}")
    say(f"Wrote {folder / 'assignments.csv'} and {folder / 'gallery.html'}")


def show_prediction(found: Findings, out: Path) -> None:
    _show_categories(found)
    for name, fault in found.left_out.items():
        warn(f"left out {name}: {fault}")
    say(f"Wrote {out}")


def _show_categories(found: Findings) -> None:
    table = found.assignments
    for word, rows in (("known", table[~table["novel"]]), ("novel", table[table["novel"]])):
        categories = counted(rows["category"].nunique(), f"{word} category", f"{word} categories")
        say(f"{counted(len(rows), 'image')} in {categories}")
