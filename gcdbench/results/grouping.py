"""Groups finished runs, and the runs that plans asked for, into rows."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gcdbench.core.keys import canonical, key_of
from gcdbench.core.settings import flatten
from gcdbench.results.described import describe, files_of
from gcdbench.results.replaced import UNPLANNED, Origin, find_earlier_code, find_replaced, is_version
from gcdbench.results.rows import Row
from gcdbench.store.records import AskedRow, PlanRecord, RunRecord, row_settings

_HELD_OUT = ("held_out", "fingerprint.held_out")
"""They add scores to a run, and leave its others as they are. So they make no new row."""


@dataclass(eq=False)
class _Draft:
    """The runs of one configuration under one revision of the code."""

    stored: dict[str, Any]
    configuration: str
    code: Mapping[str, str]
    specs: list[Mapping[str, Any]] = field(default_factory=list)
    """Those that asked for it. The last has the files' present paths."""
    plan: PlanRecord | None = None
    """The latest that asked for it."""
    order: int = UNPLANNED
    missing: set[str] = field(default_factory=set)
    kept: set[str] = field(default_factory=set)
    is_expected: bool = False


def group_rows(
    records: Mapping[str, RunRecord], plans: Sequence[PlanRecord], expected: Collection[str]
) -> list[Row]:
    """Returns one row for each configuration and revision of its code, in the order of their keys.

    Args:
        records: The finished runs by their hash.
        plans: The plans, the latest last.
        expected: The hashes of the runs whose rows are shown even if none of their runs has finished.
    """
    drafts = _Drafts(records)
    for place, plan in enumerate(plans):
        drafts.enter(plan, plan.order or place, expected)
    members, origins = drafts.members(), drafts.origins()
    replaced, earlier = find_replaced(origins), find_earlier_code(origins)
    shown = {
        key: draft
        for key, draft in sorted(drafts.by_key.items())
        if members[draft] or (draft.is_expected and key not in replaced)
    }
    bases = _bases_of_plugins(records)
    described = describe([(draft.stored | _base(draft, bases), draft.specs) for draft in shown.values()])
    return [
        Row(
            key,
            members[draft],
            missing=frozenset(draft.missing),
            kept=sum(record.hash in draft.kept for record in members[draft]),
            replaced=replaced.get(key, ()),
            has_earlier_code=key in earlier and key not in replaced,
            baseline=draft.plan.baseline if draft.plan else (),
            **vars(description),
        )
        for (key, draft), description in zip(shown.items(), described, strict=True)
    ]


class _Drafts:
    def __init__(self, records: Mapping[str, RunRecord]) -> None:
        self.by_key: dict[str, _Draft] = {}
        self._records, self._asked_at = records, dict[str, int]()
        self._by_text: dict[Hashable, _Draft] = {}
        self._revisions: defaultdict[str, list[_Draft]] = defaultdict(list)
        self._of_record = {key: self._draft_of(records[key]) for key in sorted(records)}
        for key, draft in self._of_record.items():
            draft.specs.append(records[key].spec)
            draft.order = max(draft.order, int(records[key].imported.get("order", UNPLANNED)))

    def enter(self, plan: PlanRecord, order: int, expected: Collection[str]) -> None:
        """Notes what a plan asked for. A later plan has the last word."""
        asked = defaultdict(list)
        for run in plan.runs:
            asked[run.row].append(run)
        for name, runs in asked.items():
            done = {run.hash: self._of_record[run.hash] for run in runs if run.hash in self._records}
            if source := plan.rows.get(name):
                draft = self._draft_of(source)
                draft.specs.append(source.spec)
            elif done:
                draft = next(iter(done.values()))
            else:
                continue
            for revision in self._revisions[draft.configuration]:
                revision.kept = set()
            draft.plan, draft.order = plan, order
            # A new run has earlier code too if it scores a training that was kept.
            draft.kept = {run.hash for run in runs if run.kept or done.get(run.hash, draft) is not draft}
            draft.missing |= {run.hash for run in runs} - self._records.keys()
            draft.is_expected |= any(run.hash in expected and run.hash not in done for run in runs)
            self._asked_at |= dict.fromkeys((run.hash for run in runs), order)

    def members(self) -> defaultdict[_Draft, list[RunRecord]]:
        """Returns each row's finished runs, one for each seed. A kept run joins the row that kept it."""
        homes = self._of_record | {key: draft for draft in self.by_key.values() for key in draft.kept}
        by_seed: defaultdict[_Draft, dict[int, RunRecord]] = defaultdict(dict)
        for record in sorted(self._records.values(), key=self._precedence):
            by_seed[homes[record.hash]][record.identity["seed"]] = record
        return defaultdict(
            list,
            {draft: _distinct_files([own[seed] for seed in sorted(own)]) for draft, own in by_seed.items()},
        )

    def origins(self) -> dict[str, Origin]:
        return {
            key: Origin(
                draft.stored,
                files_of(draft.stored, flatten(draft.specs[-1])),
                draft.configuration,
                draft.code,
                draft.order,
            )
            for key, draft in self.by_key.items()
        }

    def _precedence(self, record: RunRecord) -> tuple[bool, int, str]:
        """Of two runs with one seed, the one with held-out scores counts, and else the later one."""
        return bool(record.identity.get("held_out")), self._asked_at.get(record.hash, UNPLANNED), record.hash

    def _draft_of(self, source: RunRecord | AskedRow) -> _Draft:
        # Seeds are looked up by this, as flattening every identity would be slow.
        text = canonical([source.identity | {"seed": 0}, source.fingerprints]), *source.code.items()
        if text not in self._by_text:
            self._by_text[text] = self._find_or_add(
                row_settings(source.identity, source.fingerprints), source.code
            )
        return self._by_text[text]

    def _find_or_add(self, stored: dict[str, Any], code: Mapping[str, str]) -> _Draft:
        versions = {key: value for key, value in stored.items() if is_version(key)}
        configuration = key_of({key: stored[key] for key in stored.keys() - {*versions, *_HELD_OUT}})
        for draft in self._revisions[configuration]:
            # Scoring the held-out images may take further modules.
            plain, more = (draft.code, code) if stored.get("held_out") else (code, draft.code)
            extends = stored.get("held_out") != draft.stored.get("held_out") and plain.items() <= more.items()
            is_same = code == draft.code or (plain and extends)
            if is_same and versions.items() <= draft.stored.items():
                if stored.get("held_out"):
                    draft.stored, draft.code = stored, code
                return draft
        draft = self.by_key[key_of([configuration, code, versions])] = _Draft(stored, configuration, code)
        self._revisions[configuration].append(draft)
        return draft


def _distinct_files(records: Sequence[RunRecord]) -> list[RunRecord]:
    """A file that was imported under several seeds counts once."""
    first: dict[str, RunRecord] = {}
    for record in records:
        first.setdefault(record.imported.get("sha256", record.hash), record)
    return list(first.values())


def _bases_of_plugins(records: Mapping[str, RunRecord]) -> dict[str, str]:
    """The method that each plugin method extends. Built-in methods are not compared with theirs."""
    methods = ((record.identity["method"], record) for record in records.values() if record.extends)
    return {
        method["name"]: record.extends[0]
        for method, record in methods
        if f"method {method['name']}" in record.code
    }


def _base(draft: _Draft, bases: Mapping[str, str]) -> dict[str, str]:
    return {"extends": base} if (base := bases.get(draft.stored["method.name"])) else {}
