"""A run's record as a config."""

from pathlib import Path

import pytest

import gcdbench
from gcdbench import InputError
from gcdbench.config.grid import GridSpec
from support import ROOT, tiny_config


def test_a_record_makes_the_same_run_again(cli, out):
    (first,) = gcdbench.run(tiny_config(seeds=3, training__epochs=1), out).records
    status, printed = cli("run", out / "runs" / first.hash / "record.json", "--out", "again")
    assert status == 0, printed
    again = gcdbench.RunRecord.read(Path("again/runs", first.hash, "record.json"))
    assert (again.spec, again.scores, again.history) == (first.spec, first.scores, first.history)


def test_a_winner_of_select_keeps_its_hash_until_a_setting_is_changed(out):
    config = tiny_config(method="frozen", select="validation", grid={"evaluator": ["kmeans", "ss-kmeans"]})
    (winner,) = gcdbench.run(config, out).records
    folder = out / "runs" / winner.hash
    assert [run.hash for run in gcdbench.plan(folder, "again").runs] == [winner.hash]
    assert GridSpec.load(folder).notes([winner.hash]) == []
    assert f"not the recorded run {winner.hash}" in GridSpec.load(folder).notes(["another"])[0]
    assert gcdbench.make_specs(folder, overrides=["backbone.image_size=20"])[0].selection is None
    for candidate in out.glob("validation/runs/*"):
        assert [run.hash for run in gcdbench.plan(candidate, "again").runs] == [candidate.name]
    with pytest.raises(InputError, match="is not a config or a run's record"):
        gcdbench.make_specs(out / "trainings" / winner.training / "training.json")


@pytest.mark.parametrize("folder", ["tests/stored/format-2-selected", "tests/stored/format-2-methods"])
def test_a_released_record_is_read_with_the_values_of_its_release(folder):
    paths = sorted((ROOT / folder).glob("**/runs/*/record.json"))
    kinds = {}
    for path in paths:
        record = gcdbench.RunRecord.read(path, history=False)
        kinds[record.spec["method"]["name"], record.spec["ffn"]["name"]] = path, record.identity
    assert len(kinds) > 5
    for path, identity in kinds.values():
        assert [spec.identity() for spec in gcdbench.make_specs(path)] == [identity]
