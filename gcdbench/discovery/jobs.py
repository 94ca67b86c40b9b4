"""What `discover` and `predict` do, around the run itself."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import pandas as pd

from gcdbench.config.grid import GridSpec
from gcdbench.config.reading import write_config
from gcdbench.config.recipes import component_spec
from gcdbench.core import registry
from gcdbench.core.errors import InputError
from gcdbench.core.files import require_writable, write_table, write_text
from gcdbench.data.folders import absence, as_text, images_below, picture_at
from gcdbench.data.images import Picture, looks_like_an_image, skippable_faults
from gcdbench.data.split import load_split
from gcdbench.discovery.defaults import Machine, config_for
from gcdbench.discovery.findings import Findings, write_assignments
from gcdbench.discovery.gallery import render_gallery
from gcdbench.discovery.predictor import Predictor
from gcdbench.engine import hardware
from gcdbench.engine.resources import Resources
from gcdbench.engine.stage import Progress
from gcdbench.grid.plan import Plan
from gcdbench.grid.planner import make_plan
from gcdbench.store.records import DiscoveryRecord, OutputFolder, RunRecord

_ASSIGNMENTS, _GALLERY, _CONFIG, _LEFT_OUT = "assignments.csv", "gallery.html", "config.yaml", "left-out.csv"


def discover(
    images: Path,
    out: Path,
    classes: int | None,
    overrides: Iterable[str],
    execute: Callable[[Plan], RunRecord],
) -> Findings:
    folder = OutputFolder(out)
    _require_own_folder(folder, images)
    if not images.exists():
        raise InputError(f"{absence(images)} Give a folder of class folders, a CSV or an .npz file.")
    dataset = {"name": "folder" if images.is_dir() else "table", "root": str(images), "skip_unreadable": True}
    listed = len(registry.build("dataset", component_spec("dataset", dataset)).listing().pictures)
    spec, *others = GridSpec.load(config_for(dataset, listed, classes, Machine.this()), overrides).runs()
    if others:
        raise InputError(
            "--set: `discover` makes one run. For several, give its config.yaml to `gcdbench grid`."
        )
    split = load_split(registry.build("dataset", spec.dataset))
    record = execute(make_plan([spec], out, Resources([hardware.this_node()], hardware.cpus()), fetch=True))

    DiscoveryRecord(run=record.hash, known_names=list(split.known_names)).write(folder.discovery)
    pictures = split.visible.images.pictures
    table = Predictor(out).of_training_images(pictures)
    findings = Findings(_by_path(table), split.left_out, record)
    write_assignments(findings.assignments, out / _ASSIGNMENTS)
    shown = table.assign(picture=pd.Series(pictures), labelled=split.visible.labels >= 0)
    write_text(out / _GALLERY, render_gallery(findings, shown, as_text(images.name)))
    write_config(out / _CONFIG, GridSpec.config_of(spec))
    (out / _LEFT_OUT).unlink(missing_ok=True)
    if split.left_out:
        write_table(out / _LEFT_OUT, ["path", "fault"], split.left_out.items())
    return findings


def predict(run: Path, images: Path, out: Path | None, weights: Path | None, progress: Progress) -> Findings:
    if out == images:
        raise InputError(f"--out: {out} is the input, which would be lost. Choose another file.")
    predictor, pictures = Predictor(run, weights), _pictures_in(images)
    faults = skippable_faults(pictures)
    predictor.require_backbone()
    table = predictor.of_new_images([picture for picture in pictures if picture not in faults], progress)
    findings = Findings(
        _by_path(table), {each.name: fault for each, fault in faults.items()}, predictor.record
    )
    if out:
        write_assignments(findings.assignments, out)
    return findings


def _require_own_folder(folder: OutputFolder, images: Path) -> None:
    require_writable(folder.root, "results", "Choose another --out.")
    for path in (folder.root / name for name in (_ASSIGNMENTS, _GALLERY, _CONFIG, _LEFT_OUT)):
        if path == images or (path.exists() and not folder.discovery.exists()):
            raise InputError(f"--out: {path} would be overwritten. Choose another folder.")


def _pictures_in(images: Path) -> Sequence[Picture]:
    if not images.exists():
        raise InputError(f"{absence(images)} Give an image, a folder of images, a CSV or an .npz file.")
    if not images.is_dir():
        if looks_like_an_image(images):
            return [picture_at(images, images.parent)]
        table = registry.build("dataset", component_spec("dataset", {"name": "table", "root": images}))
        return table.listing(labelled=False).pictures
    if pictures := [picture_at(path, images) for path in images_below(images)]:
        return pictures
    raise InputError(f"{images} holds no image. Give a folder that does.")


def _by_path(table: pd.DataFrame) -> pd.DataFrame:
    return table.sort_values("path", kind="stable", ignore_index=True)
