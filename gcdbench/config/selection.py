"""The config key `select`: which runs of a grid compete, how each is validated, and which one wins."""

import statistics
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from gcdbench.config.epochs import with_scaled_epochs
from gcdbench.config.expansion import Point
from gcdbench.config.protocol import Protocol
from gcdbench.config.spec import RunSpec, distinct, spec_key
from gcdbench.config.validation import Selection, Validation
from gcdbench.core.errors import InputError, suggest
from gcdbench.core.settings import Seed, flatten, varying, within

_one_or_more = BeforeValidator(lambda value: value if isinstance(value, list | None) else [value])


class Select(Validation):
    by: Literal["validation"] = Field(
        "validation", description="How candidates are ranked: on the labelled images alone."
    )
    over: Annotated[list[str] | None, _one_or_more] = Field(
        None, min_length=1, description="The axes to choose among. By default, all but the components' names."
    )
    seeds: Annotated[list[Seed] | None, _one_or_more] = Field(
        None, min_length=1, description="The seeds of the validation runs. By default, the grid's seeds."
    )

    @property
    def protocol(self) -> Validation:
        return Validation(**self.model_dump(include=set(Validation.model_fields)))

    def validation_runs(self, runs: Sequence[RunSpec]) -> list[RunSpec]:
        """Turns one configuration's runs on the whole split into its runs on the validation problem.

        Under `epochs_scale: auto` their epochs depend on the data. `grid.select.with_equal_steps` sets them.
        """
        spec = runs[0] if self.epochs_scale == "auto" else with_scaled_epochs(runs[0], self.epochs_scale)
        changes = {
            "validation": self.protocol,
            "held_out": False,
            # A number that the user gave counts the classes of the whole split, not of this smaller one.
            "num_classes": "estimate" if spec.num_classes == "estimate" else "given",
        }
        seeds = self.seeds or [run.seed for run in runs]
        return [spec.model_copy(update=changes | {"seed": seed}) for seed in seeds]


@dataclass(frozen=True)
class CandidateGroup:
    """Configurations that compete in validation, of which one wins."""

    candidates: list[list[RunSpec]]
    """For each candidate, its runs on the whole split, one for each seed."""
    over: list[str]
    select: Select

    def trials(self) -> list[RunSpec]:
        """Returns the validation runs of all candidates. A group with one candidate needs none."""
        return [
            trial
            for runs in self.candidates
            for trial in self.select.validation_runs(runs)
            if len(self.candidates) > 1
        ]

    def winner(self, scores: Mapping[str, float]) -> list[RunSpec]:
        """Returns the runs of the candidate with the best mean validation score.

        Args:
            scores: The score of each finished validation run, by `spec_key`. A candidate that lacks one
                of its scores cannot win.
        """
        if len(self.candidates) == 1:
            return self.candidates[0]
        ranked = []
        for runs in self.candidates:
            keys = [spec_key(trial) for trial in self.select.validation_runs(runs)]
            if all(key in scores for key in keys):
                ranked.append((statistics.fmean(scores[key] for key in keys), runs))
        if not ranked:
            return []
        score, runs = max(ranked, key=lambda pair: round(pair[0], 9))  # the first one wins a tie
        selection = Selection(
            over=self.over, candidates=len(ranked), protocol=self.select.protocol, score=score
        )
        return [spec.model_copy(update={"selection": selection}) for spec in runs]


def candidate_groups(points: Sequence[Point], axes: Collection[str], select: Select) -> list[CandidateGroup]:
    """Groups a grid's points into those that compete with each other.

    By default each combination of components chooses its own hyperparameters. If the grid varies nothing
    but components, those compete.
    """
    free = {axis for axis in axes if not (Protocol.is_set_by(axis) or axis in ("held_out", "seeds"))}
    if select.over:
        choices = [{axis for typed in select.over for axis in _named(typed, axes, free)}]
    else:
        choices = [{axis for axis in free if axis != "addons" and not axis.endswith(".name")}, free]
    for tuned in choices:
        found = _grouped(points, set(axes) - tuned, tuned, select)
        if any(len(group.candidates) > 1 for group in found):
            return found
    raise InputError(
        "select: the grid leaves nothing to choose. Add an axis such as `training.lr: [0.1, 0.01]`, or "
        "remove `select`."
    )


def _named(typed: str, axes: Collection[str], free: Collection[str]) -> list[str]:
    """Returns the axes that an entry of `select.over` names. A component stands for its settings too."""
    section = typed.replace("η", "eta").removesuffix(".name")
    if not any(within(axis, [section]) for axis in axes):
        raise InputError(f"select.over: '{typed}' is no axis of the grid. {suggest(typed, axes)}")
    if named := [axis for axis in free if within(axis, [section])]:
        return named
    raise InputError(
        f"select.over: '{typed}' is part of the problem, so its values do not compete. Remove it."
    )


def _protocol_of(spec: RunSpec) -> dict[str, Any]:
    """Returns a run's protocol settings, since a recipe can change them too, as CMS's names an estimator."""
    settings = flatten(spec.identity())
    settings.pop("training.views", None)  # a run that does not train is comparable under any views
    return {path: value for path, value in settings.items() if Protocol.is_set_by(path)}


def _grouped(
    points: Sequence[Point], fixed: Collection[str], tuned: Collection[str], select: Select
) -> list[CandidateGroup]:
    groups: defaultdict[str, defaultdict[str, list[RunSpec]]] = defaultdict(lambda: defaultdict(list))
    for settings, runs in points:
        values = {path: value for path, value in settings.items() if path in fixed} | _protocol_of(runs[0])
        groups[repr(sorted(values.items()))][spec_key(runs[0].model_copy(update={"seed": 0}))] += runs
    found = []
    for group in groups.values():
        candidates = [distinct(runs) for runs in group.values()]
        rows = [flatten(run.model_dump(mode="json")) | {"addons": list(run.addons)} for run, *_ in candidates]
        found.append(CandidateGroup(candidates, sorted(set(varying(rows)) & set(tuned)), select))
    return found
