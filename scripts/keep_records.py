"""Copies an output folder's records into `leaderboards/`, and writes their CSV beside them.

Usage: python scripts/keep_records.py NAME DIR...

NAME is the bundled config that was run. Its `dataset.root` takes the place of this machine's path. Records
that are there already stay, so a long grid can be kept in pieces.
"""

import sys
from pathlib import Path

import gcdbench
from gcdbench.config.grid import GridSpec
from gcdbench.core.files import absolute
from gcdbench.store.records import OutputFolder


def main(name: str, *folders: str) -> None:
    root = GridSpec.load(name).settings["dataset.root"]
    kept = OutputFolder(Path(__file__).parents[1] / "leaderboards" / name)
    for folder in (OutputFolder(absolute(each)) for each in folders):
        for source, target in ((folder, kept), (folder.validation, kept.validation)):
            for record in map(gcdbench.RunRecord.read, source.records()):
                spec = record.spec | {"dataset": record.spec["dataset"] | {"root": root}}
                record.model_copy(update={"spec": spec}).write(target.record(record.hash))
    gcdbench.leaderboard(kept.root, out=kept.root.with_suffix(".csv"))


if __name__ == "__main__":
    main(*sys.argv[1:])
