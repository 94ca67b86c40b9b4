"""The labels of runs and rows, and the protocol that says which of them are comparable."""

import pytest

from gcdbench.config.protocol import Protocol
from gcdbench.core.settings import flatten
from gcdbench.results.described import describe
from gcdbench.results.labels import label_rows, label_runs, natural_order
from support import tiny_spec


def run(edit=None, spec_only=None, **changes):
    spec = tiny_spec(**changes)
    identity = flatten(spec.identity()) | (edit or {})
    typed = (edit or {}) | (spec_only or {})
    return identity, spec.model_dump(mode="json") | typed | {"given": [*spec.given, *typed]}


def labels(*runs):
    return list(label_runs(dict(enumerate(runs))).values())


def test_a_label_has_the_components_and_the_given_settings_that_vary():
    assert labels(
        run(method="frozen"),
        run(method="selex", training__weight_decay=0.3),
        run(seed=1),
        run(ffn="moe", ffn__K=2),
        run(ffn="moe", ffn__K=3, edit={"addons.mine.name": "mine", "addons.mine.weight": 1}),
        run(ffn="moe", ffn__K=3, edit={"addons.mine.name": "mine", "addons.mine.weight": 2}),
    ) == [
        "frozen",
        "selex standard weight_decay=0.3",
        "simgcd standard seed=1",
        "simgcd moe K=2 seed=0",
        "simgcd moe K=3 + mine weight=1 seed=0",
        "simgcd moe K=3 + mine weight=2 seed=0",
    ]


def test_files_are_named_as_the_user_named_them_and_never_by_a_hash():
    roots = [run(spec_only={"dataset.root": f"/data/{name}/train"}) for name in ("birds", "cars")]
    assert labels(*roots) == ["simgcd standard root=birds/train", "simgcd standard root=cars/train"]
    files = [run({"method.file": name * 16}, {"method.file": f"/x/{name}.npy"}) for name in "ab"]
    assert labels(*files) == ["simgcd standard file=a.npy", "simgcd standard file=b.npy"]
    assert labels(run(), run()) == ["simgcd standard", "simgcd standard #2"]


def test_a_default_is_named_only_where_two_rows_were_asked_for_in_the_same_words():
    recipes = [run(method="legogcd", dataset=name, dataset__root=".") for name in ("cub", "cars")]
    assert labels(*recipes) == ["legogcd standard dataset=cub", "legogcd standard dataset=cars"]
    identity, spec = run()
    changed = identity | {"training.momentum": 0.5}, spec
    assert labels(run(), changed) == ["simgcd standard momentum=0.9", "simgcd standard momentum=0.5"]


def test_a_paper_gets_display_names_and_symbols():
    ours = run({"method.name": "simgcd-ours", "extends": "simgcd"}, addons=["lora"])
    runs = [ours, *(run(ffn="consensus", ffn__init="slice", ffn__eta=eta) for eta in (0.5, 2.0))]
    runs[2][1]["remarks"] = {"ffn consensus": "odd"}
    found = label_rows(describe([(identity, [spec]) for identity, spec in runs]))
    assert [label.parts() for label in found] == [
        ("SimGCD", "Ours", "LoRA"),
        ("SimGCD", "ConGCD (η=0.5)"),
        ("SimGCD", "ConGCD (odd, η=2.0)"),
    ]
    assert found[2].text(brief=True) == "simgcd consensus (odd) eta=2.0"


def test_numbers_sort_as_numbers():
    ordered = ["K=4", "K=12", "lr=5e-05", "lr=0.01", "lr=0.1", "vit-2", "vit-10", "x=-2", "x=-1"]
    assert sorted(ordered[1::2] + ordered[::2], key=natural_order) == ordered


@pytest.mark.parametrize(
    ("changes", "parts"),
    [
        ({"method": "frozen"}, []),
        ({"ffn": "moe", "training__lr": 0.3}, []),
        ({"training__views": "live"}, ["views"]),
        ({"num_classes": 7, "backbone__image_size": 32}, ["image_size", "class_count"]),
    ],
)
def test_rows_are_comparable_exactly_where_select_lets_them_compete(changes, parts):
    assert Protocol.of(run()[0]).differences(Protocol.of(run(**changes)[0])) == parts
    assert any(Protocol.is_set_by(key.replace("__", ".")) for key in changes) == bool(parts)
