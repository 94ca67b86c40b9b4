"""Run records with chosen scores, for tests of what is made from records."""

import re
from functools import reduce

from gcdbench import RunRecord
from gcdbench.core import registry
from gcdbench.core.keys import key_of
from gcdbench.results.plans import write_plan
from gcdbench.store.records import AskedRow, AskedRun, ClassCount, OutputFolder, Scores, row_settings
from support import tiny_spec

NASTY = ["<script>x</script>", "=cmd", "a_b% & $c$ #{d} ^~", r"\input{x} | *e* [f](g) `h`"]
CUB = {"dataset.name": "cub", "backbone.name": "dino-vitb16"}


def store(folder, score, split="a", edit=None, seconds=None, fields=None, novel=None, spec=None, **changes):
    """`edit` sets dotted keys of the identity, to values that no spec would allow, and `fields` the rest."""
    resolved = spec or tiny_spec(**changes)
    identity, spec = resolved.identity(), resolved.model_dump(mode="json")
    for path, value in (edit or {}).items():
        *sections, key = path.split(".")
        for values in (identity, spec):
            reduce(lambda values, name: values.setdefault(name, {}), sections, values)[key] = value
        spec["given"].append(path)
        if key == "name" and value in registry.names(kind := registry.kind_named(sections[0])):
            spec["titles"][f"{kind} {value}"] = registry.get(kind, value).title or value
    record = RunRecord(
        hash=key_of([identity, split, (fields or {}).get("code")]),
        training=key_of(identity),
        spec=spec,
        identity=identity,
        fingerprints={"data": "d", "split": split},
        counts={"unlabelled": 1200},
        scores=Scores(all=score, known=score + 10, novel=novel),
        class_count=ClassCount(value=10, origin="given", error=0),
        metrics={"nmi": score / 2},
        trained_parameters=7,
        history=[{"epoch": epoch, "loss": 1 / (1 + epoch)} for epoch in range(2)],
        diagnostics={},
        warnings={},
        timings={} if seconds is None else {"training": seconds},
        libraries={},
        hardware={},
    ).model_copy(update=fields)
    record.write(OutputFolder(folder).record(record.hash))
    return record


def store_seeds(folder, scores, **changes):
    return [
        store(folder, score, seed=seed, **changes) for seed, score in enumerate(scores) if score is not None
    ]


def ask(folder, records, *, failed=(), kept=(), baseline=(), layout=None):
    """Stores a plan for some records. Those in `failed` are deleted, as if they had never finished.

    Those in `kept` are taken as done, for the code of the others.
    """
    out, runs, rows = OutputFolder(folder), [], {}
    for record in [*kept, *records, *failed]:
        row, is_kept = key_of(row_settings(record.identity, record.fingerprints)), record in kept
        runs.append(
            AskedRun(hash=record.hash, label="a run", row=row, training=record.training, kept=is_kept)
        )
        rows[row] = AskedRow(**{name: getattr(record, name) for name in AskedRow.model_fields})
    for record in failed:
        out.record(record.hash).unlink()
    write_plan(out, runs, rows, baseline, layout)


def latex_lines(text):
    return [
        [cell.strip() for cell in re.split(r"(?<!\\)&", line.removesuffix(r"\\"))]
        for line in text.splitlines()
        if " & " in line
    ]


def addon(name, **params):
    """The `edit` that gives a record an add-on."""
    return {f"addons.{name}.{key}": value for key, value in {"name": name, "version": 1, **params}.items()}


def plugin(name, *bases, code="1"):
    """The arguments of `store` for a plugin method that extends some others."""
    return {
        "edit": {"method.name": name},
        "fields": {"extends": list(bases), "code": {f"method {name}": code}},
    }


def chosen(*paths, candidates=2):
    """The `edit` that makes a record the winner of a `select`."""
    return {"selection.over": list(paths), "selection.candidates": candidates}
