"""Makes sure of a copy of a dataset, and describes its split."""

from gcdbench.core.errors import InputError
from gcdbench.data.datasets.base import Dataset
from gcdbench.data.datasets.benchmark import Benchmark
from gcdbench.data.download import Downloading, download, unpack
from gcdbench.data.images import require_readable
from gcdbench.data.report import DataReport
from gcdbench.data.split import load_split


def fetch(dataset: Dataset, progress: Downloading) -> None:
    if not isinstance(dataset, Benchmark):
        return
    try:
        # All archives first: with one of two unpacked, the next call would take the copy for whole.
        paths = [download(archive, folder, progress) for archive, folder in dataset.downloads()]
    except InputError as error:
        raise InputError(f"{error}\n{dataset.origin}") from None
    for path in paths:
        unpack(path)


def survey(dataset: Dataset) -> DataReport:
    """Decodes every image."""
    split, held_out = load_split(dataset), None
    require_readable(split.visible.images.pictures)
    notes, changed = list(split.warnings().values()), dataset.params.changes_to_the_draw()
    is_reference = isinstance(dataset, Benchmark) and not (split.departure or changed)
    if isinstance(dataset, Benchmark):
        if changed and not split.departure:
            notes.append(f"The copy is sound, but with {', '.join(changed)} set the split is your own.")
        elif is_reference and not dataset.reference.classes_sha256:
            notes.append("No hash of this listing is known, so only its classes and its size were checked.")
        try:
            pictures = dataset.held_out_listing().pictures
            require_readable(pictures)
            held_out = len(pictures) or None
        except InputError as error:
            notes.append(f"The held-out split cannot be used. {str(error).partition(': ')[2] or error}")

    hidden, known = split.visible.labels < 0, split.visible.num_known
    return DataReport(
        folder=dataset.folder if isinstance(dataset, Benchmark) else getattr(dataset.params, "root", None),
        labelled=int((~hidden).sum()),
        unlabelled=int(hidden.sum()),
        unlabelled_known=None if split.truth is None else int((split.truth[hidden] < known).sum()),
        known_classes=split.known_names,
        classes=split.visible.num_classes,
        held_out=held_out,
        is_reference=is_reference,
        notes=notes,
    )
