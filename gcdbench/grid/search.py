"""Runs a config's `search`: each row's trials on the validation problem, and then the rows' winners.

Tune samples the values and stops trials, but none of its state is kept. Each search has a record of its
trials. To resume or extend it, those are given to a fresh searcher and scheduler, and report their stored
scores again without training.
"""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from contextlib import chdir, nullcontext
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gcdbench.config.grid import GridSpec
from gcdbench.config.search import RowSearch, Search
from gcdbench.config.spec import RunSpec, distinct
from gcdbench.config.validation import Selection
from gcdbench.core.errors import DamagedError, InputError, TrainingError
from gcdbench.core.keys import key_of
from gcdbench.engine.resources import Resources
from gcdbench.grid.plan import Plan
from gcdbench.grid.select import OnSplits, Planner, Runner, followed_by, with_equal_steps
from gcdbench.grid.tasks import Event
from gcdbench.grid.tracker import Outcome
from gcdbench.results.labels import label_runs
from gcdbench.store.integrity import lock_of, set_aside
from gcdbench.store.records import OutputFolder, RunRecord, SearchRecord, SearchTrial, checkpoint_of

if TYPE_CHECKING:
    from gcdbench.engine.stages.chain import Splits

PARTS = 9
"""A trial is scored after each ninth of its epochs, and ASHA may stop it after one ninth or three."""
WORST_SCORE = 0.0


@dataclass(frozen=True)
class SearchJob:
    """What Ray's driver and its trials need to know about one row's search.

    Attributes:
        row: The row and its space.
        search: The config's settings.
        stored: The trials of earlier calls.
        out: The folder of the validation runs.
        folder: The folder at which the config's relative paths start.
        resources: The machines.
        searcher: A Tune searcher in place of `search.algorithm`.
        scheduler: A Tune scheduler in place of `search.scheduler`.
    """

    row: RowSearch
    search: Search
    stored: Sequence[SearchTrial]
    out: Path
    folder: Path
    resources: Resources
    searcher: Any = None
    scheduler: Any = None

    @property
    def stops_trials(self) -> bool:
        return self.scheduler is not None or self.search.scheduler != "none"

    def rounded(self, sampled: Mapping[str, Any]) -> dict[str, Any]:
        return {path: each.rounded(sampled[path]) for path, each in self.row.space.items()}

    def run_trial(
        self, sampled: Mapping[str, Any], report: Callable[[dict[str, Any]], None], splits: "Splits"
    ) -> None:
        """Scores some values on the validation problem. `report` stops the trial by raising."""
        values = self.rounded(sampled)
        if earlier := next((each for each in self.stored if each.has_ended and each.values == values), None):
            for ninths, score in earlier.curve:
                report(result_of(ninths, score))
            return
        from gcdbench.grid.planner import make_plan
        from gcdbench.grid.worker import execute_all

        with chdir(self.folder) if self.folder.is_dir() else nullcontext():
            first, *others = with_equal_steps(self.row.trial(values), splits)
        epochs = first.training.epochs
        if self.stops_trials:
            training = first.training.model_copy(update={"eval_every": math.ceil(epochs / PARTS)})
            first = first.model_copy(update={"training": training})
        plan = make_plan([first, *others], self.out, self.resources, fetch=False, splits=splits)
        folder, watched = OutputFolder(self.out), plan.runs[0].training

        def follow(event: Event) -> None:
            if event.state == "failed":
                log = folder.log(event.log)
                raise TrainingError(event.note + (f" See {log}" if log.exists() else ""))
            if (
                event.stage == watched
                and "accuracy/all" in event.metrics
                and event.metrics["epoch"] + 1 < epochs
            ):
                try:
                    report(
                        result_of(
                            PARTS * (event.metrics["epoch"] + 1) / epochs, event.metrics["accuracy/all"]
                        )
                    )
                except BaseException:  # a stopped trial is never continued
                    checkpoint_of(folder.training_record(watched)).unlink(missing_ok=True)
                    raise

        execute_all(plan, follow, log_prints=True)
        report(result_of(PARTS, mean_score([RunRecord.read(folder.record(run.hash)) for run in plan.runs])))


def result_of(ninths: float, score: float) -> dict[str, Any]:
    """Returns what a trial reports to Tune."""
    return {"ninths_trained": ninths, "score": score}


def mean_score(records: Sequence[RunRecord]) -> float:
    """The validation score of some runs: their mean accuracy on all classes."""
    return statistics.fmean(record.scores.all for record in records if record.scores)


Tune = Callable[[SearchJob, Plan, Callable[[int, SearchTrial], None]], Sequence[Any]]
"""Runs a search on Ray, reports each change of a numbered trial, and returns Tune's results.

The plan is that of an example trial.
"""


@dataclass(frozen=True)
class _Row:
    """A row's search, and where its record is."""

    search: RowSearch
    label: str
    path: Path

    def trials(self) -> list[SearchTrial]:
        """Returns the stored trials. Without an intact record the search restarts, and reuses its runs."""
        try:
            return SearchRecord.read(self.path).trials
        except (FileNotFoundError, DamagedError):
            return []


@dataclass(frozen=True)
class Searches(OnSplits):
    """The searches of a config, one for each row that has a setting of the space.

    Attributes:
        config: The config.
        rows: Every row, searched or not.
        search: The config's settings.
        searcher: A Tune searcher in place of `search.algorithm`.
        scheduler: A Tune scheduler in place of `search.scheduler`.
    """

    config: GridSpec
    rows: Sequence[RowSearch]
    search: Search
    searcher: Any = None
    scheduler: Any = None

    @classmethod
    def of(cls, grid: GridSpec) -> "Searches":
        search, rows = grid.searches()
        return cls(grid, rows, search)

    @property
    def specs(self) -> list[RunSpec]:
        """The validation runs of one example trial for each search."""
        return distinct(spec for row in self.rows if row.space for spec in row.trial(row.example))

    @property
    def example_winners(self) -> list[RunSpec]:
        return distinct(spec for row in self.rows for spec in row.runs(row.example))

    @property
    def method(self) -> str:
        """How the values are chosen, in the words of a leaderboard."""
        searcher = getattr(self.searcher, "searcher", self.searcher)  # inside a ConcurrencyLimiter
        algorithm = self.search.algorithm if searcher is None else type(searcher).__name__
        scheduler = self.search.scheduler if self.scheduler is None else type(self.scheduler).__name__
        return f"{algorithm} search" + ("" if scheduler == "none" else f" with {scheduler}")

    def plan(self, out: Path, planner: Planner) -> Plan:
        """Returns the plan of the winners if all searches are finished, or else that of example trials."""
        rows = self._searched(out, planner)
        left = [self.search.samples - sum(each.has_ended for each in self._counted(row)) for row in rows]
        if not any(left):
            return planner(self._winners(rows), out)
        if self.searcher is None and self.search.algorithm == "optuna" and not find_spec("optuna"):
            raise InputError(
                "search.algorithm: `optuna` is not installed. Run `pip install 'gcdbench[optuna]'`, or "
                "choose `random`."
            )
        examples = planner(with_equal_steps(self.specs, self.splits), OutputFolder(out).validation.root)
        sentences = [
            f"{row.label}: {self.method} in {', '.join(row.search.space)}. Trials: "
            f"{self.search.samples - count} done, {count} to run."
            for row, count in zip(rows, left, strict=True)
        ]
        trials = replace(examples, searches=sentences, output_bytes=examples.output_bytes * max(left))
        return followed_by(trials, planner(self.example_winners, out))

    def run(
        self,
        out: Path,
        planner: Planner,
        runner: Runner,
        tune: Tune,
        resources: Resources,
        tried: Callable[[str, SearchTrial], None],
    ) -> Outcome:
        """Finishes every search, and then trains the winners on the whole split."""
        from gcdbench.results.leaderboard import update_csv

        validation, rows = OutputFolder(out).validation, self._searched(out, planner)
        failures: dict[str, str] = {}
        results = {}
        for row in rows:
            row.path.parent.mkdir(parents=True, exist_ok=True)
            with lock_of(row.path):
                if not self._is_finished(row):
                    if not row.trials():
                        set_aside(row.path)
                    job = SearchJob(
                        row.search,
                        self.search,
                        self._counted(row),
                        validation.root,
                        Path.cwd(),
                        resources,
                        self.searcher,
                        self.scheduler,
                    )
                    specs = with_equal_steps(row.search.trial(row.search.example), self.splits)
                    example = planner(specs, validation.root)
                    results[row.label] = tune(job, example, self._recorder(row, tried))
            failures |= self._failures(row, validation)
        update_csv(validation)
        winners = self._winners(rows)
        outcome = runner(winners, out)[1] if winners else Outcome([], {}, None)
        return replace(outcome, failures=failures | dict(outcome.failures), tune_results=results)

    def _searched(self, out: Path, planner: Planner) -> list[_Row]:
        """Finds each search's record. Its key covers all that the scores depend on, but not `samples`."""
        validation, found = OutputFolder(out).validation, {}
        for row in (row for row in self.rows if row.space):
            specs = [spec for path in row.space for each in row.variations(path) for spec in row.trial(each)]
            hashes = planner(with_equal_steps(specs, self.splits), validation.root).hashes
            key = key_of([hashes, row.space, self.method, self.search.seed])
            found[key] = row, row.runs(row.example)[0]
        labels = label_runs(
            {
                key: (spec.identity() | {"seed": 0}, spec.model_dump(mode="json"))
                for key, (_, spec) in found.items()
            }
        )
        return [
            _Row(row, labels[key].replace(" seed=0", ""), validation.search(key))
            for key, (row, _) in found.items()
        ]

    def _counted(self, row: _Row) -> list[SearchTrial]:
        return row.trials()[: self.search.samples]

    def _is_finished(self, row: _Row) -> bool:
        return sum(each.has_ended for each in self._counted(row)) == self.search.samples

    def _recorder(
        self, row: _Row, tried: Callable[[str, SearchTrial], None]
    ) -> Callable[[int, SearchTrial], None]:
        trials = dict(enumerate(row.trials()))
        space = {path: each.distribution for path, each in row.search.space.items()}

        def record(number: int, trial: SearchTrial) -> None:
            if number in trials and trials[number].has_ended:
                return  # it only reports its stored scores again
            trials[number] = trial
            SearchRecord(label=row.label, space=space, trials=[trials[n] for n in sorted(trials)]).write(
                row.path
            )
            if trial.state != "running":
                tried(f"[{number + 1}/{self.search.samples}] {row.label}", trial)

        return record

    def _failures(self, row: _Row, validation: OutputFolder) -> dict[str, str]:
        trials = self._counted(row)
        failures = {
            f"search: {row.label} {trial.settings}": trial.cause
            for trial in trials
            if trial.state == "failed"
        }
        if not self._has_drawn_all(trials):
            failures[f"search: {row.label}"] = f"Ray stopped before it finished. See {validation.log('ray')}"
        elif all(trial.state == "stopped" for trial in trials):
            failures[f"search: {row.label}"] = (
                "The scheduler stopped every trial, so none can win. Loosen it."
            )
        return failures

    def _has_drawn_all(self, trials: Sequence[SearchTrial]) -> bool:
        return sum(trial.state != "running" for trial in trials) == self.search.samples

    def _winners(self, rows: Sequence[_Row]) -> list[RunSpec]:
        winners = [spec for row in self.rows if not row.space for spec in row.runs({})]
        for row in rows:
            trials = self._counted(row)
            # A stopped trial has only an early score, and an interrupted search has had a smaller budget.
            if not (
                self._has_drawn_all(trials) and (done := [each for each in trials if each.state == "done"])
            ):
                continue
            best = max(done, key=lambda trial: round(trial.curve[-1][1], 9))  # the first one wins a tie
            selection = Selection(
                over=list(row.search.space),
                candidates=row.search.count_distinct(trial.values for trial in trials if trial.has_ended),
                protocol=row.search.select.protocol,
                score=best.curve[-1][1],
                search=self.method,
                search_key=row.path.stem,
            )
            winners += [
                spec.model_copy(update={"selection": selection}) for spec in row.search.runs(best.values)
            ]
        return distinct(winners)
