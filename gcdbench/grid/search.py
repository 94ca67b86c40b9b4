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
from gcdbench.core.errors import InputError, TrainingError
from gcdbench.core.keys import key_of
from gcdbench.engine.resources import Resources
from gcdbench.grid.plan import Plan
from gcdbench.grid.search_records import StoredSearch
from gcdbench.grid.select import OnSplits, Planner, Runner, followed_by, with_equal_steps
from gcdbench.grid.tasks import Event
from gcdbench.grid.tracker import Outcome
from gcdbench.results.labels import label_runs
from gcdbench.store.integrity import lock_of, set_aside
from gcdbench.store.records import OutputFolder, RunRecord, SearchTrial, checkpoint_of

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
        keep_results: Whether trials take the finished runs of other code as done.
    """

    row: RowSearch
    search: Search
    stored: Sequence[SearchTrial]
    out: Path
    folder: Path
    resources: Resources
    searcher: Any = None
    scheduler: Any = None
    keep_results: bool = False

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
        plan = make_plan(
            [first, *others],
            self.out,
            self.resources,
            fetch=False,
            splits=splits,
            keep_results=self.keep_results,
        )
        folder, watched = OutputFolder(self.out), plan.runs[0].training

        def follow(event: Event) -> None:
            if event.state == "failed":
                log = folder.log(event.log)
                raise TrainingError(event.note + (f" See {log}" if log.exists() else ""))
            trained = event.metrics.get("epoch", 0) + 1
            if event.stage == watched and "accuracy/all" in event.metrics and trained < epochs:
                try:
                    report(result_of(PARTS * trained / epochs, event.metrics["accuracy/all"]))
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
        searches = self._stored(out, planner)
        left = [self.search.samples - each.ended() for each in searches]
        warnings = [each.warning for each in searches if each.warning]
        if not any(left) and (specs := self._winners(searches)):
            winners = planner(specs, out)
            return replace(winners, warnings=[*warnings, *winners.warnings])
        if self.searcher is None and self.search.algorithm == "optuna" and not find_spec("optuna"):
            raise InputError(
                "search.algorithm: `optuna` is not installed. Run `pip install 'gcdbench[optuna]'`, or "
                "choose `random`."
            )
        examples = self._plan_trials(self.specs, out, planner)
        sentences = [
            f"{each.label}: {self.method} in {', '.join(each.row.space)}. Trials: "
            f"{self.search.samples - count} done, {count} to run."
            for each, count in zip(searches, left, strict=True)
        ]
        trials = replace(
            examples,
            searches=sentences,
            output_bytes=examples.output_bytes * max(left),
            warnings=[*warnings, *examples.warnings],
        )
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

        validation, searches = OutputFolder(out).validation, self._stored(out, planner)
        failures: dict[str, str] = {}
        results = {}
        for each in searches:
            each.path.parent.mkdir(parents=True, exist_ok=True)
            with lock_of(each.path):
                if not each.trials():
                    set_aside(each.path)  # if it exists, it is damaged
                if each.ended() < self.search.samples:
                    example = self._plan_trials(each.row.trial(each.row.example), out, planner)
                    job = SearchJob(
                        each.row,
                        self.search,
                        each.trials(),
                        validation.root,
                        Path.cwd(),
                        resources,
                        self.searcher,
                        self.scheduler,
                        example.keep_results,
                    )
                    results[each.label] = tune(job, example, each.recorder(tried))
            failures |= each.failures(validation.log("ray"))
        update_csv(validation)
        winners = self._winners(searches)
        outcome = runner(winners, out)[1] if winners else Outcome([], {}, None)
        return replace(outcome, failures=failures | dict(outcome.failures), tune_results=results)

    def _plan_trials(self, specs: list[RunSpec], out: Path, planner: Planner) -> Plan:
        return planner(with_equal_steps(specs, self.splits), OutputFolder(out).validation.root)

    def _stored(self, out: Path, planner: Planner) -> list[StoredSearch]:
        """Finds each search's record. Its key covers all that the scores depend on, but not `samples`."""
        folder, found = OutputFolder(out), {}
        for row in (row for row in self.rows if row.space):
            specs = [spec for path in row.space for each in row.variations(path) for spec in row.trial(each)]
            plan = self._plan_trials(specs, out, planner)
            settings = key_of([[run.settings for run in plan.runs], row.space, self.method, self.search.seed])
            found[settings] = row, plan, row.runs(row.example)[0]
        labels = label_runs(
            {
                key: (spec.identity() | {"seed": 0}, spec.model_dump(mode="json"))
                for key, (*_, spec) in found.items()
            }
        )
        searches = []
        for settings, (row, plan, _) in found.items():
            # Trials that may have kept the runs of other code must not later pass for those of today's.
            path = folder.validation.search(key_of([settings, plan.hashes, plan.keep_results]))
            label = labels[settings].replace(" seed=0", "")
            own = StoredSearch(row, label, path, settings, self.method, self.search.samples)
            searches.append(own.among_earlier(folder, planner, keep=plan.keep_results))
        return searches

    def _winners(self, searches: Sequence[StoredSearch]) -> list[RunSpec]:
        unsearched = [spec for row in self.rows if not row.space for spec in row.runs({})]
        return distinct([*unsearched, *(spec for each in searches for spec in each.winner())])
