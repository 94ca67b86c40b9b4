"""The plan of a grid: the runs that a config asks for, and the work that they still need."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from gcdbench.config.spec import RunSpec
from gcdbench.engine.resources import TrialSize
from gcdbench.grid.tasks import Task
from gcdbench.store.records import AskedRow, TableLayout

if TYPE_CHECKING:
    from gcdbench.engine.stages.evaluation import Evaluation


@dataclass(frozen=True)
class PlannedRun:
    """One run of a plan.

    Attributes:
        spec: The run's settings, with every default resolved.
        hash: The key that names the run's folder.
        label: A short description that tells the run from the others of the plan.
        done: Whether the output folder already has its record.
        row: The key of its leaderboard row.
        training: The key of its training.
        settings: A hash of its settings and its data, without its code.
        kept: Whether `--keep-results` has taken it, or its training, from a run that other code made.
        stages: The keys of a continual run's trainings, from stage 0.
    """

    spec: RunSpec
    hash: str
    label: str
    done: bool
    row: str
    training: str
    settings: str = ""
    kept: bool = False
    stages: tuple[str, ...] = ()


@dataclass(frozen=True)
class Plan:
    """The runs that a config asks for, what is missing of them, and how that would run.

    Attributes:
        out: The output folder.
        runs: Every distinct run, done or not.
        cache_bytes: The disk space that the missing token banks and other shared stages will take.
        warnings: What the user should know before training. None of it stops the grid.
        tasks: Internal. The missing work, in an order in which it can run.
        inputs: Internal. A sample of the files that the tasks read.
        hashes: Internal. The hash of each spec that was asked for.
        plugins: Internal. The digest of each plugin's code, by kind and name.
        later_runs: Under `select`, while `runs` are the validation runs, about how many runs on the whole
            split will follow.
        output_bytes: An estimate of the disk space that the missing runs will take in `out`.
        device: What the trials run on: `CPU`, or the name of the GPU.
        precision: The precision of the runs, with `auto` resolved. Several are joined by "and".
        threads: The number of CPU threads of each trial.
        trials_at_once: The most trials that run at the same time.
        notes: How each dataset's files were understood.
        baseline: The config's `baseline`, as the `KEY=VALUE` texts that `--baseline` takes.
        layout: The config's `table` and `published`, if it has either.
        searches: While a `search` is unfinished, a sentence on each row's trials. `runs` are then examples.
        group_sizes: The number of runs in each group that trains together.
        card_bytes: The size of the missing token banks that are made on the GPU, and take no disk space.
        keep_results: Whether finished runs of other code are taken as done.
        trial_size: Internal. What Ray reserves for each trial.
        rows: Internal. One run of each leaderboard row, by `PlannedRun.row`.
        bound_runs: Internal. The stages that the planner built for the runs of each task.
    """

    out: Path
    runs: Sequence[PlannedRun]
    cache_bytes: int
    warnings: Sequence[str]
    tasks: Sequence[Task]
    inputs: Sequence[Path]
    hashes: Sequence[str]
    plugins: Mapping[str, str]
    later_runs: int = 0
    output_bytes: int = 0
    device: str = "CPU"
    precision: str = "float32"
    threads: int = 1
    trials_at_once: int = 1
    notes: Sequence[str] = ()
    baseline: Sequence[str] = ()
    layout: TableLayout | None = None
    searches: Sequence[str] = ()
    group_sizes: Sequence[int] = ()
    card_bytes: int = 0
    keep_results: bool = False
    trial_size: TrialSize | None = field(default=None, repr=False)
    rows: Mapping[str, AskedRow] = field(default_factory=dict, repr=False)
    bound_runs: Mapping[str, Sequence["Evaluation"]] = field(default_factory=dict, repr=False, compare=False)
