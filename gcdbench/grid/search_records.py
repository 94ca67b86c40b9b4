"""The record of one row's search: where it is, how trials enter it, and which of them wins."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from gcdbench.config.search import RowSearch
from gcdbench.config.spec import RunSpec
from gcdbench.config.validation import Selection
from gcdbench.core.errors import DamagedError
from gcdbench.grid.select import Planner
from gcdbench.store import migrate
from gcdbench.store.records import OutputFolder, RunRecord, SearchRecord, SearchTrial


@dataclass(frozen=True)
class StoredSearch:
    """One row's search, with the file that holds its trials.

    Attributes:
        row: The row and its space.
        label: The row's name.
        path: The file, which need not exist.
        settings: A hash of all that the scores depend on apart from the code.
        method: The algorithm and the scheduler, in words.
        samples: The number of trials that the config asks for. The file may have more.
        warning: What the plan says of a stored search that differs from this one only in code.
    """

    row: RowSearch
    label: str
    path: Path
    settings: str
    method: str
    samples: int
    warning: str = ""

    def trials(self) -> list[SearchTrial]:
        """Returns the stored trials that count, which are the first `samples`."""
        return self._all_trials()[: self.samples]

    def ended(self) -> int:
        return sum(trial.has_ended for trial in self.trials())

    def recorder(self, tried: Callable[[str, SearchTrial], None]) -> Callable[[int, SearchTrial], None]:
        """Returns a function that stores each change of a numbered trial, and passes its end to `tried`."""
        trials = dict(enumerate(self._all_trials()))

        def record(number: int, trial: SearchTrial) -> None:
            if number in trials and trials[number].has_ended:
                return  # it only reports its stored scores again
            trials[number] = trial
            in_order = [trials[each] for each in sorted(trials)]
            stored = SearchRecord(
                label=self.label, space=self.distributions, trials=in_order, settings=self.settings
            )
            stored.write(self.path)
            if trial.state != "running":
                tried(f"[{number + 1}/{self.samples}] {self.label}", trial)

        return record

    def failures(self, ray_log: Path) -> dict[str, str]:
        """Returns the cause of each failed trial, and any other reason why the search has no winner."""
        trials, name = self.trials(), f"search: {self.label}"
        failures = {f"{name} {trial.settings}": trial.cause for trial in trials if trial.state == "failed"}
        if self._was_interrupted():
            failures[name] = f"Ray stopped before it finished. See {ray_log}"
        elif all(trial.state == "stopped" for trial in trials):
            failures[name] = "The scheduler stopped every trial, so none can win. Let it stop fewer."
        return failures

    def winner(self) -> list[RunSpec]:
        """Returns the best trial's runs on the whole split, or none if there is no winner."""
        trials = self.trials()
        # A stopped trial has only an early score, and an interrupted search has had a smaller budget.
        if self._was_interrupted() or not (done := [each for each in trials if each.state == "done"]):
            return []
        best = max(done, key=lambda trial: round(trial.curve[-1][1], 9))  # the first one wins a tie
        selection = Selection(
            over=list(self.row.space),
            candidates=self.row.count_distinct(trial.values for trial in trials if trial.has_ended),
            protocol=self.row.select.protocol,
            score=best.curve[-1][1],
            search=self.method,
            search_key=self.path.stem,
        )
        return [spec.model_copy(update={"selection": selection}) for spec in self.row.runs(best.values)]

    def among_earlier(self, out: OutputFolder, planner: Planner, *, keep: bool) -> Self:
        """Looks for a search of other code that came further. With `keep` that takes this one's place."""
        furthest = max([self, *self._of_other_code(out, planner)], key=lambda each: each.ended())
        if furthest is self:
            return self
        found = f"{self.label}: an earlier search differs only in code (trials done: {furthest.ended():,})."
        if keep:
            return replace(furthest, warning=f"{found} It is kept.")
        fix = "If the change cannot affect its scores, stop now and give --keep-results."
        return replace(self, warning=f"{found} It will be repeated. {fix}")

    @property
    def distributions(self) -> dict[str, str]:
        return {path: each.distribution for path, each in self.row.space.items()}

    def _all_trials(self) -> list[SearchTrial]:
        """Without an intact record the search starts again, and its trials find their finished runs."""
        try:
            return SearchRecord.read(self.path).trials
        except (FileNotFoundError, DamagedError):
            return []

    def _was_interrupted(self) -> bool:
        return sum(trial.state != "running" for trial in self.trials()) < self.samples

    def _of_other_code(self, out: OutputFolder, planner: Planner) -> Iterator[Self]:
        from gcdbench.grid.earlier import settings_key

        for path in out.validation.searches():
            with suppress(DamagedError):
                stored, other = SearchRecord.read(path), replace(self, path=path)
                records = (RunRecord.read(each, history=False) for each in out.records())
                runs = ((settings_key(each.identity, each.fingerprints), each) for each in records)
                if migrate.is_same_search(stored, other, lambda specs: planner(specs, out.root), runs):
                    yield other
