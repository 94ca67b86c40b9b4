"""Downloads and checks a copy of a dataset, and describes or exports its split."""

from pathlib import Path

from gcdbench.core.errors import InputError
from gcdbench.core.files import write_table
from gcdbench.data.datasets.base import Dataset
from gcdbench.data.datasets.benchmark import Benchmark
from gcdbench.data.download import Downloading, download, unpack
from gcdbench.data.folders import SPLIT_COLUMNS
from gcdbench.data.images import require_readable
from gcdbench.data.report import DataReport
from gcdbench.data.split import Split


def fetch(dataset: Dataset, progress: Downloading) -> None:
    """Downloads and unpacks the public archives that a benchmark's folder lacks."""
    if not isinstance(dataset, Benchmark):
        return
    try:
        # Download all archives first. With one of two unpacked, the next call would not fetch the other.
        paths = [download(archive, folder, progress) for archive, folder in dataset.downloads()]
    except InputError as error:
        raise InputError(f"{error}\n{dataset.origin}") from None
    for path in paths:
        unpack(path)


def survey(dataset: Dataset, split: Split) -> DataReport:
    """Decodes every image of a dataset, and describes its split."""
    held_out = None
    require_readable(split.visible.images.pictures)
    notes, changed = list(split.warnings().values()), dataset.params.changes_to_the_draw()
    if isinstance(dataset, Benchmark):
        if changed and not split.departure:
            notes.append(f"The copy is complete, but with {', '.join(changed)} set the split is your own.")
        elif split.is_reference and not dataset.reference.classes_sha256:
            notes.append("No hash of this listing is known, so only its classes and its size were checked.")
        try:
            pictures = dataset.held_out_listing().pictures
            require_readable(pictures)
            held_out = len(pictures) or None
        except InputError as error:
            notes.append(f"The held-out split cannot be used.\n{error}")

    hidden, known = split.visible.labels < 0, split.visible.num_known
    return DataReport(
        folder=dataset.folder if isinstance(dataset, Benchmark) else getattr(dataset.params, "root", None),
        labelled=int((~hidden).sum()),
        unlabelled=int(hidden.sum()),
        unlabelled_known=None if split.truth is None else int((split.truth[hidden] < known).sum()),
        known_classes=split.known_names,
        classes=split.visible.num_classes,
        held_out=held_out,
        is_reference=split.is_reference,
        notes=notes,
        summary=split.summary,
    )


def export_split(split: Split, file: Path) -> None:
    """Writes each image's name, file, label and true class. A cell is empty where there is none."""
    pictures, labels = split.visible.images.pictures, split.visible.labels.tolist()
    truth = labels if split.truth is None else split.truth.tolist()
    names = dict(enumerate(split.class_names))
    rows = [
        (
            each.name,
            str(each.source) if isinstance(each.source, Path) else "",
            names.get(label),
            names.get(true),
        )
        for each, label, true in zip(pictures, labels, truth, strict=True)
    ]
    # In the split's own order, which unlike that of the names says nothing of the classes.
    write_table(file, SPLIT_COLUMNS, rows)
