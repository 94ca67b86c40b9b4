"""Configs as people type them, too much of anything, and random damage."""

import json
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import gcdbench
from gcdbench import InputError, RunRecord, RunSpec
from gcdbench.config.grid import GridSpec
from support import tiny_config
from trees import write

CLEAN = """\
dataset: {name: cub, root: ~/birds}
backbone: dinov2-vits14
method: simgcd
ffn: consensus
training:
  lr: 1e-3
seeds: 3
grid:
  - ffn.η: 2
  - ffn:
      K: [4, 6]
"""
reusing_fixtures = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def runs(content, *overrides):
    return GridSpec.load(write("c.yaml", content), overrides).runs()


@pytest.mark.parametrize(
    "content", [CLEAN, CLEAN.replace("\n", "\r\n").encode("utf-8-sig"), CLEAN.encode("utf-16")], ids=range(3)
)
def test_a_config_as_people_type_it(content):
    found = [
        (spec.dataset.root, spec.training.lr, spec.seed, spec.ffn.eta, spec.ffn.K) for spec in runs(content)
    ]
    assert found == [
        (Path.home().resolve() / "birds", 0.001, 3, eta, k) for eta, k in ((2, 8), (0.5, 4), (0.5, 6))
    ]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("  lr", "\tlr", "line 6: .*Indent with spaces"),
        ("seeds: 3", "method: gcd", "line 7: .*duplicate key"),
        ("seeds: 3", "training.lr: 3", "line 6: training.lr is given twice"),
        ("seeds", "seed", "line 7: seed: unknown key"),
        ("seeds: 3", "epochs: 3", "line 7: epochs: unknown key. Did you mean 'training.epochs'"),
        ("lr:", "rate:", "line 6: training.rate: unknown key"),
        ("root:", "rot:", "line 1: dataset.rot: no chosen dataset has"),
        ("K:", "KK:", "line 11: ffn.KK: no chosen ffn has"),
        ("η: 2", "η: -2", "line 9: ffn.eta: -2 is too small"),
        ("simgcd", "simgdc", "line 3: method.name: there is no method"),
    ],
)
def test_a_mistake_comes_with_its_line(old, new, message):
    with pytest.raises(InputError, match=rf"^\S*c\.yaml, {message}"):
        runs(CLEAN.replace(old, new))


def test_a_mistake_in_an_override_is_not_blamed_on_the_file():
    with pytest.raises(InputError, match=r"^training\.lr: "):
        runs(CLEAN, "training.lr=-1")


LAUGHS = "a0: &a0 [1, 1]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12)
)
CHAIN = "a0: &a0 [1]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 2000))
AXES = {f"training.{name}": list(range(1, 31)) for name in ("epochs", "lr", "bank_seed", "head_lr_scale")}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "#" * 300_000, "over the limit of 256 KB"),
        ("grid: " + "[" * 100_000, "line 1: nested over the limit of 20 levels"),
        (CHAIN, "line 20: nested over the limit"),
        (LAUGHS, "line 6: its aliases expand to over the limit of 200,000 values"),
        ("grid: &a [*a]", "contains itself"),
        (json.dumps(tiny_config(grid=AXES)), "810,000 runs, over the limit of 100,000"),
    ],
    ids=lambda text: text[:12],
)
def test_too_much_is_refused_before_any_run_is_built(content, message, monkeypatch):
    monkeypatch.setattr(RunSpec, "parse", lambda *_: pytest.fail("a run was built"))
    with pytest.raises(InputError, match=message):
        runs(content)


def test_limits_hold_for_mappings_and_overrides_too():
    with pytest.raises(InputError, match="over the limit of 100,000"):
        GridSpec.load(tiny_config(seeds=range(10**12))).runs()
    with pytest.raises(InputError, match=r"backbone\.image_size: .*nearest valid value is 2048"):
        runs(CLEAN, "backbone.image_size=140000")
    with pytest.raises(InputError, match="nested over the limit"):
        runs(CLEAN, "grid=" + "[" * 5000)


@reusing_fixtures
@given(
    st.lists(
        st.tuples(
            st.integers(0, len(CLEAN)),
            st.integers(0, 4),
            st.text("\n\t :-[]{},&*!|>%'\"#?<.0ae~", max_size=6),
        ),
        max_size=3,
    )
)
def test_no_edit_of_a_config_gives_a_traceback(edits):
    text = CLEAN
    for place, removed, typed in edits:
        text = text[:place] + typed + text[place + removed :]
    try:
        assert runs(text)
    except InputError as error:
        assert str(error)  # noqa: PT017


values = st.recursive(
    st.none() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=3,
)


@pytest.mark.slow
def test_any_change_to_a_record_is_refused_without_a_traceback(out):
    (record,) = gcdbench.run(tiny_config(method="frozen"), out).records
    path = out / "runs" / record.hash / "record.json"
    text = path.read_text()
    stored = json.loads(text)

    @given(
        st.builds(lambda key, value: json.dumps(stored | {key: value}), st.sampled_from(list(stored)), values)
        | st.builds(
            lambda place, typed: text[:place] + typed + text[place + 1 :],
            st.integers(0, len(text)),
            st.text(max_size=2),
        )
        | values.map(json.dumps)
    )
    def check(changed):
        write(path, changed)
        try:
            assert RunRecord.read(path) == record
            assert gcdbench.status(out)[0].state == "done"
        except InputError:
            with pytest.raises(InputError):
                gcdbench.leaderboard(out)

    check()
    write(path, json.dumps(stored, sort_keys=True, indent=4).replace("\n", "\r\n"))
    assert RunRecord.read(path) == record
