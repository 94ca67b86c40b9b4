"""Copies the records of a bundled config's output folders into `leaderboards/`, without their weights.

The copy stands alone: it has no path of this machine, the leaderboard is rebuilt from it, and the config has
nothing left to run in it. Records that are there already stay, so a long grid can be kept in pieces.
"""

import argparse
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import gcdbench
from gcdbench.config.grid import GridSpec
from gcdbench.core.errors import InputError
from gcdbench.core.files import absolute
from gcdbench.results.plans import plan_file, plans_of
from gcdbench.results.runs import Runs
from gcdbench.store.records import OutputFolder, RunRecord, SearchRecord

LEADERBOARDS = Path(__file__).parents[1] / "leaderboards"


def keep(name: str, folders: Sequence[Path], into: Path, *, unfinished: bool) -> Path:
    """Keeps the records, and returns the folder that they are now in."""
    grid = GridSpec.load(name)
    settings = {point.settings["dataset.name"]: point.settings for point in grid.points()}
    finished, partial = OutputFolder(into / name), OutputFolder(into / "unfinished" / name)
    sources = [OutputFolder(absolute(each)) for each in folders]
    if empty := [each.root for each in sources if not each.records() + each.validation.records()]:
        raise InputError(f"{empty[0]} holds no finished run. Give a folder that `gcdbench grid` wrote.")
    if not unfinished:
        sources.insert(0, partial)
        _require_finished([finished, *sources])

    kept = partial if unfinished else finished
    for source in sources:
        _copy(source, kept, settings)
        _copy(source.validation, kept.validation, settings)
    if not unfinished:
        gcdbench.leaderboard(kept.root, out=into / f"{name}.csv")
        shutil.rmtree(partial.root, ignore_errors=True)
    return kept.root


def _require_finished(folders: Sequence[OutputFolder]) -> None:
    """A run that failed counts as finished. Its row is marked as missing a seed."""
    advice = "Finish the grid, or add --unfinished."
    for phase in (folders, [folder.validation for folder in folders]):
        runs = Runs.read(folder.root for folder in phase)
        current = {row.key for row in runs.rows if not row.replaced}
        asked = {run.hash for plan in runs.plans for run in plan.runs if run.row in current}
        failed = {path.stem for folder in phase for path in folder.failures()}
        if missing := asked - runs.records.keys() - failed:
            raise InputError(f"{len(missing)} of {len(asked)} runs are not done. {advice}")
    if not any(folder.records() for folder in folders):
        raise InputError(f"Only validation runs are done. {advice}")


def _copy(source: OutputFolder, target: OutputFolder, settings: Mapping[str, Mapping[str, Any]]) -> None:
    """`settings` has the config's values for each of its datasets."""

    def portable(spec: Mapping[str, Any]) -> Any:
        return _portable(spec, settings.get(spec["dataset"]["name"], {}))

    for record in map(RunRecord.read, source.records()):
        # A record that lists files which are not beside it would count as damaged, and be run again.
        changes = {"spec": portable(record.spec), "files": {}}
        record.model_copy(update=changes).write(target.record(record.hash))
    for plan in plans_of(source):
        rows = {key: row.model_copy(update={"spec": portable(row.spec)}) for key, row in plan.rows.items()}
        plan.model_copy(update={"rows": rows}).write(plan_file(target, plan))
    for path in source.searches():
        SearchRecord.read(path).write(target.search(path.stem))


def _portable(value: Any, settings: Mapping[str, Any], key: str = "") -> Any:
    """Replaces each absolute path in a spec by the config's own value, or else by its last part."""
    if isinstance(value, dict):
        return {name: _portable(own, settings, f"{key}.{name}".lstrip(".")) for name, own in value.items()}
    if isinstance(value, str) and Path(value).is_absolute():
        return settings.get(key) or f"./{Path(value).name}"
    return value


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="the bundled config that was run")
    parser.add_argument("folders", nargs="+", type=Path, metavar="DIR", help="its output folders")
    parser.add_argument(
        "--unfinished",
        action="store_true",
        help="keep a partly run grid in unfinished/NAME, with no CSV, so that it can be continued elsewhere",
    )
    parser.add_argument("--into", type=Path, default=LEADERBOARDS, help="by default, leaderboards/")
    given = parser.parse_args(arguments)
    try:
        kept = keep(given.name, given.folders, given.into, unfinished=given.unfinished)
    except InputError as error:
        parser.error(str(error))
    print(f"Kept the records in {kept}.")
    if given.unfinished:
        print(f"To continue, copy that folder to DIR, and run: gcdbench grid {given.name} --out DIR")


if __name__ == "__main__":
    main(sys.argv[1:])
