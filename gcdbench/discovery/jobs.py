"""Carries out `discover` and `predict`: reads the images, starts the run, and writes the files."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from gcdbench.config.grid import GridSpec
from gcdbench.config.reading import write_config
from gcdbench.config.recipes import component_spec
from gcdbench.config.sections import refuse_sections
from gcdbench.config.spec import RunSpec
from gcdbench.core import registry
from gcdbench.core.errors import InputError
from gcdbench.core.files import require_no_overwrite, require_writable, write_table, write_text
from gcdbench.data.folders import ASSIGNMENT_COLUMNS, absence, as_text, has_columns, images_below, picture_at
from gcdbench.data.images import Picture, looks_like_an_image, skippable_faults
from gcdbench.discovery.defaults import Machine, config_for, looks_balanced
from gcdbench.discovery.findings import Findings, write_assignments
from gcdbench.discovery.gallery import render_gallery
from gcdbench.discovery.predictor import Predictor
from gcdbench.engine import host
from gcdbench.engine.resources import Resources
from gcdbench.engine.stage import Progress
from gcdbench.engine.stages.chain import Splits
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
    """Makes one run on a user's images, and writes its categories to `out`."""
    folder = OutputFolder(out)
    _require_own_folder(folder, images)
    if not images.exists():
        raise InputError(f"{absence(images)} Give a folder of class folders, a table or an .npz file.")
    dataset = {"name": "folder" if images.is_dir() else "table", "root": str(images), "skip_unreadable": True}
    machine, splits = Machine.this(), Splits()
    overrides = [overrides] if isinstance(overrides, str) else list(overrides)
    # The overrides may say how to read the images, and the defaults depend on what is read.
    split = splits.of(_single_run(config_for(dataset, 1, classes, machine), overrides))
    count, balance = len(split.visible.images) + len(split.left_out), looks_balanced(split.visible.labels)
    spec = _single_run(config_for(dataset, count, classes, machine, balance=balance), overrides)
    node = host.this_node()
    resources = Resources([node.model_copy(update={"gpus": min(1, node.gpus)})], node.cpus)  # for one run
    record = execute(make_plan([spec], out, resources, fetch=True, splits=splits))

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


def predict(
    run: Path,
    images: Path,
    out: Path | None,
    weights: Path | None,
    table_settings: Mapping[str, Any],
    progress: Progress,
) -> Findings:
    """Assigns images to the categories of a finished run, and writes them to `out` if that is given."""
    if out and images.is_file():
        require_no_overwrite(out, [images])
    pictures = _pictures_in(images, table_settings)
    if out:
        files = (each.source for each in pictures if isinstance(each.source, Path))
        # Earlier predictions may be replaced even inside an input folder. The run's own assignments may not.
        is_earlier = out.is_file() and has_columns(out, ASSIGNMENT_COLUMNS) and out.name != _ASSIGNMENTS
        inputs = filter(None, [images, run, weights])
        require_no_overwrite(out, [*(each for each in inputs if each.is_file() or not is_earlier), *files])
    predictor = Predictor(run, weights)
    faults = skippable_faults(pictures)
    predictor.require_backbone()
    table = predictor.of_new_images([picture for picture in pictures if picture not in faults], progress)
    findings = Findings(
        _by_path(table), {each.name: fault for each, fault in faults.items()}, predictor.record
    )
    if out:
        write_assignments(findings.assignments, out)
    return findings


def _single_run(config: Mapping[str, Any], overrides: Sequence[str]) -> RunSpec:
    grid = GridSpec.load(config, overrides)
    refuse_sections(grid, "discover", "search", "select", "baseline", "continual")
    spec, *others = grid.runs()
    if others:
        raise InputError(
            "--set: `discover` makes one run. For several, give its config.yaml to `gcdbench grid`."
        )
    return spec


def _require_own_folder(folder: OutputFolder, images: Path) -> None:
    require_writable(folder.root, "results", "Choose another --out.")
    written = [folder.root / name for name in (_ASSIGNMENTS, _GALLERY, _CONFIG, _LEFT_OUT)]
    for path in (*written, folder.leaderboard):
        require_no_overwrite(path, [images] if images.is_file() else [])
        if path in written and path.exists() and not folder.discovery.exists():
            raise InputError(f"--out: {path} would be overwritten. Choose another folder.")


def _pictures_in(images: Path, table_settings: Mapping[str, Any]) -> Sequence[Picture]:
    if not images.exists():
        raise InputError(f"{absence(images)} Give an image, a folder of images, a table or an .npz file.")
    if not images.is_dir() and not looks_like_an_image(images):
        settings = component_spec("dataset", {**table_settings, "name": "table", "root": images})
        return registry.build("dataset", settings).listing(labelled=False).pictures
    if table_settings:
        raise InputError(f"--set: it says how to read a table, and {images} is not one. Remove it.")
    if not images.is_dir():
        return [picture_at(images, images.parent)]
    if pictures := [picture_at(path, images) for path in images_below(images)]:
        return pictures
    raise InputError(f"{images} holds no image. Give a folder that does.")


def _by_path(table: pd.DataFrame) -> pd.DataFrame:
    return table.sort_values("path", kind="stable", ignore_index=True)
