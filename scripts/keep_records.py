"""Copies the records of a bundled config's output folders into `leaderboards/`, and rebuilds its CSV there.

The copy has no weights, histories, validation runs or paths of this machine. Records that are there already
stay.
"""

import argparse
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
from gcdbench.store.records import OutputFolder, RunRecord

LEADERBOARDS = Path(__file__).parents[1] / "leaderboards"


def keep(name: str, folders: Sequence[Path], into: Path) -> Path:
    """Keeps the records, and returns the folder that they are now in."""
    grid = GridSpec.load(name)
    settings = {point.settings["dataset.name"]: point.settings for point in grid.points()}
    kept, sources = OutputFolder(into / name), [OutputFolder(absolute(each)) for each in folders]
    if empty := [each.root for each in sources if not each.records()]:
        raise InputError(f"{empty[0]} holds no finished run. Give a folder that `gcdbench grid` wrote.")
    _require_finished([kept, *sources])
    for source in sources:
        _copy(source, kept, settings)
    gcdbench.leaderboard(kept.root, out=into / f"{name}.csv")
    return kept.root


def _require_finished(folders: Sequence[OutputFolder]) -> None:
    """A run that failed counts as finished. Its row is marked as missing a seed."""
    rows = Runs.read(folder.root for folder in folders).rows
    failed = {path.stem for folder in folders for path in folder.failures()}
    if missing := {run for row in rows if not row.replaced for run in row.missing} - failed:
        raise InputError(f"The grid is not finished: it lacks {len(missing)} of its runs.")


def _copy(source: OutputFolder, target: OutputFolder, settings: Mapping[str, Mapping[str, Any]]) -> None:
    """`settings` has the config's values for each of its datasets."""

    def portable(spec: Mapping[str, Any]) -> Any:
        return _portable(spec, settings.get(spec["dataset"]["name"], {}))

    for record in map(RunRecord.read, source.records()):
        # A record that lists files which are not beside it would count as damaged, and be run again.
        changes = {"spec": portable(record.spec), "files": {}, "history": []}
        record.model_copy(update=changes).write(target.record(record.hash))
    for plan in plans_of(source):
        rows = {key: row.model_copy(update={"spec": portable(row.spec)}) for key, row in plan.rows.items()}
        plan.model_copy(update={"rows": rows}).write(plan_file(target, plan))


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
    parser.add_argument("--into", type=Path, default=LEADERBOARDS, help="by default, leaderboards/")
    given = parser.parse_args(arguments)
    try:
        kept = keep(given.name, given.folders, given.into)
    except InputError as error:
        parser.error(str(error))
    print(f"Kept the records in {kept}.")


if __name__ == "__main__":
    main(sys.argv[1:])
