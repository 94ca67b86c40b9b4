"""Run records with chosen scores, for tests of what is made from records."""

from gcdbench import RunRecord
from gcdbench.core.keys import key_of
from gcdbench.store.records import ClassCount, OutputFolder, Scores
from support import tiny_spec

NASTY = ["<script>x</script>", "=cmd", "a_b% & $c$ #{d} ^~", r"\input{x} | *e* [f](g) `h`"]
CUB = {"dataset.name": "cub", "backbone.name": "dino-vitb16"}


def store(folder, score, split="a", edit=None, seconds=None, **changes):
    """`edit` sets dotted keys of the identity, to values that no spec would allow."""
    identity = tiny_spec(**changes).identity()
    for path, value in (edit or {}).items():
        section, key = path.split(".")
        identity[section][key] = value
    record = RunRecord(
        hash=key_of([identity, split]),
        training=key_of(identity),
        spec=identity,
        identity=identity,
        fingerprints={"data": "d", "split": split},
        counts={},
        scores=Scores(all=score, known=score + 10, novel=None),
        class_count=ClassCount(value=10, origin="given", error=0),
        metrics={"nmi": score / 2},
        trained_parameters=7,
        history=[{"epoch": epoch, "loss": 1 / (1 + epoch)} for epoch in range(2)],
        diagnostics={},
        warnings={},
        timings={} if seconds is None else {"training": seconds},
        libraries={},
        hardware={},
    )
    record.write(OutputFolder(folder).record(record.hash))
    return record


def store_seeds(folder, scores, **changes):
    return [
        store(folder, score, seed=seed, **changes) for seed, score in enumerate(scores) if score is not None
    ]
