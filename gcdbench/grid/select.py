"""Runs a config in its phases: under `select`, first the candidates on validation, then the winners."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self

from gcdbench.config.axes import MAX_RUNS
from gcdbench.config.epochs import with_steps_of
from gcdbench.config.grid import GridSpec
from gcdbench.config.selection import CandidateGroup
from gcdbench.config.spec import RunSpec, distinct, spec_key
from gcdbench.core.errors import InputError
from gcdbench.grid.plan import Plan
from gcdbench.grid.tracker import Outcome
from gcdbench.results.published_lists import layout_of
from gcdbench.store.records import OutputFolder, RunRecord

if TYPE_CHECKING:
    from gcdbench.engine.stages.chain import Splits

Planner = Callable[[list[RunSpec], Path], Plan]
"""Plans some runs for an output folder."""
Runner = Callable[[list[RunSpec], Path], tuple[Plan, Outcome]]
"""Plans some runs for an output folder, and runs them."""


def annotated(plan: Plan, config: GridSpec | None) -> Plan:
    """Adds to a plan what only the config knows: its baseline, its table, and its notes for the user."""
    if config is None:
        return plan
    warnings = [*config.notes(plan.hashes), *plan.warnings]
    return replace(plan, warnings=warnings, baseline=config.baseline, layout=layout_of(*config.table))


def followed_by(first: Plan, later: Plan) -> Plan:
    """Adds the disk space and the warnings of the winners' plan to the plan of the validation runs."""
    return replace(
        first,
        cache_bytes=first.cache_bytes + later.cache_bytes,
        output_bytes=first.output_bytes + later.output_bytes,
        warnings=list(dict.fromkeys([*first.warnings, *later.warnings])),
        later_runs=len(later.runs),
    )


def with_equal_steps(specs: Iterable[RunSpec], splits: "Splits") -> list[RunSpec]:
    """Gives the validation runs that have `epochs_scale: auto` as many steps as on the whole split."""

    def lengthened(spec: RunSpec) -> RunSpec:
        whole = spec.model_copy(update={"validation": None})
        return with_steps_of(spec, len(splits.of(whole).visible.images), len(splits.of(spec).visible.images))

    return [
        lengthened(spec) if spec.validation and spec.validation.epochs_scale == "auto" else spec
        for spec in specs
    ]


class OnSplits:
    """The base of a config's phases, all of which share its loaded splits."""

    @cached_property
    def splits(self) -> "Splits":
        from gcdbench.engine.stages.chain import Splits

        return Splits()


@dataclass(frozen=True)
class Phases(OnSplits):
    """The runs that a config asks for.

    Attributes:
        specs: The runs of the first phase. Without `select` there is no second one.
        groups: Under `select`, the groups of candidates, each of which gets one winner.
        config: The config, unless the runs were given as specs.
    """

    specs: list[RunSpec]
    groups: Sequence[CandidateGroup] = ()
    config: GridSpec | None = None

    @classmethod
    def of(cls, grid: GridSpec) -> Self:
        if not (groups := grid.candidate_groups()):
            return cls(grid.runs(), config=grid)
        count = sum(len(group.select.seeds or runs) for group in groups for runs in group.candidates)
        if count > MAX_RUNS:
            raise InputError(
                f"select.seeds: the candidates would make {count:,} validation runs, over the limit of "
                f"{MAX_RUNS:,}. Give fewer seeds or fewer candidates."
            )
        return cls(distinct(trial for group in groups for trial in group.trials()), groups, grid)

    @property
    def example_winners(self) -> list[RunSpec]:
        """The first candidate of each group, which stands for the winner until that is known."""
        return distinct(spec for group in self.groups for spec in group.candidates[0])

    def plan(self, out: Path, planner: Planner) -> Plan:
        """Returns the plan of the first phase that has work left, with the disk space of all that follow."""
        if not self.groups:
            return planner(self.specs, out)
        validation = OutputFolder(out).validation
        first = planner(with_equal_steps(self.specs, self.splits), validation.root)
        if not first.tasks:
            records = [RunRecord.read(validation.record(run.hash)) for run in first.runs]
            return planner(self._winners(first, records), out)
        return followed_by(first, planner(self.example_winners, out))

    def run(self, out: Path, planner: Planner, runner: Runner, *, fail_fast: bool = False) -> Outcome:
        """Runs every phase, and returns the outcome of the last with the failures of all."""
        if not self.groups:
            return runner(self.specs, out)[1]
        planner(self.example_winners, out)  # refuses now what would stop the winners later
        first, validated = runner(
            with_equal_steps(self.specs, self.splits), OutputFolder(out).validation.root
        )
        winners = [] if fail_fast and validated.failures else self._winners(first, validated.records)
        outcome = runner(winners, out)[1] if winners else Outcome([], {}, None)
        failures = {f"validation: {label}": cause for label, cause in validated.failures.items()}
        return replace(outcome, failures=failures | dict(outcome.failures))

    def _winners(self, validation: Plan, records: Iterable[RunRecord]) -> list[RunSpec]:
        by_hash = {record.hash: record.scores.all for record in records if record.scores}
        scores = {
            spec_key(spec): by_hash[key]
            for spec, key in zip(self.specs, validation.hashes, strict=True)
            if key in by_hash
        }
        return distinct(spec for group in self.groups for spec in group.winner(scores))
