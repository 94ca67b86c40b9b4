"""The images of each stage, and its scores."""

import hashlib

import numpy as np
import pytest

import gcdbench
import trees
from gcdbench import InputError
from gcdbench.config.continual import Continual
from gcdbench.data.continual import load_stages
from gcdbench.data.datasets.cifar import Cifar100
from gcdbench.engine.stages.continual.evaluation import stage_scores
from gcdbench.extend import Listing, Picture
from support import build, continual_config, golden, needs_shared_data, tiny_config


def sha256(numbers):
    return hashlib.sha256(",".join(map(str, numbers)).encode()).hexdigest()


def cifar100(monkeypatch):
    """The official labels, around images of one pixel."""

    def read(self, training):
        classes = (
            list(map(int, trees.lines("cifar100/train_labels.txt.gz"))) if training else [*range(100)] * 100
        )
        pixels = [np.uint8([[[row // 256, row % 256, training]]]) for row in range(len(classes))]
        return Listing([Picture(str(row), each) for row, each in enumerate(pixels)], classes)

    monkeypatch.setattr(Cifar100, "read", read)
    return build("dataset", "cifar100", root=".")


@needs_shared_data
@pytest.mark.parametrize("name", ["cifar100", "cub"])
def test_the_stages_have_the_authors_images(name, monkeypatch):
    dataset = cifar100(monkeypatch) if name == "cifar100" else build("dataset", "cub", root=trees.cub("."))
    listing, tests = dataset.listing(), [picture.name for picture in dataset.held_out_listing().pictures]
    positions = {picture.name: place for place, picture in enumerate(listing.pictures)}
    test_positions = {name: place for place, name in enumerate(tests)}
    expected = golden("continual_splits")["datasets"][name]
    assert sha256(listing.classes) == expected["listing_labels_sha256"]
    for seed, wanted in expected["order_seeds"].items():
        split = load_stages(dataset, Continual(order_seed=int(seed)))
        assert split.class_names == [listing.name_of(each) for each in wanted["class_order"]]
        assert len(split.stages) == 6
        for own in wanted["stages"]:
            stage, rows = split.stages[own["stage"]], split.test_rows(own["stage"])
            found = np.array([positions[picture.name] for picture in stage.visible.images.pictures])
            assert sha256(np.sort(found)) == own["positions_sha256"]
            assert sha256(stage.truth[found.argsort()]) == own["targets_sha256"]
            assert (stage.visible.num_classes, len(rows)) == (own["classes_so_far"], own["test_images"])
            if name == "cub":
                tested = sorted(test_positions[split.held_out.images.pictures[row].name] for row in rows)
                assert sha256(tested) == own["test_positions_sha256"]


def test_the_four_accuracies_are_the_authors():
    file = golden("happy_loss")
    cases = {name: case for name, case in file["params"]["cases"].items() if case["part"] == "accuracy"}
    assert len(cases) >= 3
    for name, case in cases.items():
        known, stage, inputs = case["num_known_classes"], case["stage"], file["inputs"][name]
        earlier = known + (stage - 1) * case["num_new_classes"] if stage else 0
        found = stage_scores(np.array(inputs["y_true"]), np.array(inputs["y_pred"]), known, earlier)
        for part in ("all", "old", "new", "initial"):
            wanted = file["expected"][name].get(part)
            assert found[part] == (None if wanted is None else pytest.approx(100 * wanted, abs=1e-7)), name


def test_a_class_that_moves_to_another_output_is_lost_only_without_the_matching():
    found = stage_scores(np.array([0, 0, 1, 1, 2]), np.array([2, 2, 1, 1, 0]), known=2, earlier=2)
    assert (found["initial"], found["initial_unmatched"]) == (100, 50)


def digits(**settings):
    return load_stages(build("dataset", "digits", images_per_class=125), Continual(**settings))


def test_another_dataset_gets_the_stated_defaults_and_has_test_images_held_out():
    split = digits()
    assert np.bincount(split.held_out.truth).tolist() == [25] * 10
    assert not set(split.held_out.images.digests) & set(split.visible.images.digests)
    assert np.bincount(split.stages[0].truth).tolist() == [80] * 5
    assert np.bincount(split.stages[2].truth).tolist() == [5] * 6 + [80]
    assert np.bincount(digits(new_images=30, earlier_images=0).stages[2].truth).tolist() == [0] * 6 + [30]
    half = digits(data_fraction=0.6)
    assert np.bincount(half.stages[1].truth).tolist() == [3] * 5 + [48]
    assert np.bincount(half.held_out.truth).tolist() == [15] * 10


def test_only_stage_0_has_labels_and_no_stages_order_follows_its_classes():
    first, *later = digits().stages
    assert np.array_equal(first.visible.labels, first.truth)
    for stage in later:
        assert set(stage.visible.labels) == {-1}
        assert stage.visible.images.digests == sorted(stage.visible.images.digests)
        assert not set(stage.visible.images.digests) & set(first.visible.images.digests)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"method": "gcd"}, "'gcd' cannot train stage by stage.*Choices: frozen, happy, simgcd"),
        ({"method": "sptnet"}, "'sptnet' cannot train stage by stage"),
        ({"num_classes": "estimate"}, "num_classes: .*`given`"),
        ({"held_out": True}, "held_out: "),
        ({"evaluator": "mean-shift-ward"}, "needs labelled images"),
        ({"dataset__labelled_fraction": 0.3}, "continual.labelled_fraction"),
        ({"continual__stages": 7}, "continual.stages: .*4 of the 10"),
        ({"continual__stage": 7}, "continual.stage: .*stages"),
        ({"continual__labelled_fraction": 0.01}, "too few images"),
        ({"continual__new_images": 1, "continual__earlier_images": 0}, "3 images for 7 classes"),
        ({"training__batch_size": 37}, "stage 0 has only 36 images"),
        ({"select": "validation", "grid": {"training.lr": [0.1, 0.2]}}, "select: .*static"),
    ],
)
def test_what_cannot_work_is_refused_before_training(changes, message, out):
    with pytest.raises(InputError, match=message):
        gcdbench.plan(continual_config(**changes), out)


def test_happy_needs_stages():
    with pytest.raises(InputError, match="Add `continual"):
        gcdbench.make_specs(tiny_config(method="happy"))


def test_the_section_is_switched_on_and_off_and_varied_like_any_other():
    def stages(config, *overrides):
        specs = gcdbench.make_specs(config, overrides=overrides)
        return [spec.continual and spec.continual.stages for spec in specs]

    assert stages(tiny_config(continual={})) == stages(tiny_config(), "continual=true") == [5]
    assert stages(continual_config(method="simgcd"), "continual=none") == [None]
    assert stages(tiny_config(grid={"continual": ["none", {"stages": 2}]})) == [None, 2]
    assert stages(continual_config(method="frozen", grid={"continual.epochs": [1, 2]})) == [2]


@pytest.mark.parametrize(("dataset", "entropy", "epochs"), [("cifar100", 1, 30), ("cub", 2, 20)])
def test_the_published_recipe(dataset, entropy, epochs):
    *_, spec = gcdbench.make_specs("continual-cifar100", overrides=[f"dataset.name={dataset}"])
    method, training = spec.method, spec.training
    assert (method.entropy_weight, method.teacher_warmup * training.epochs) == (entropy, 30)
    assert (training.epochs, training.lr, training.backbone_lr_scale) == (100, 0.1, 1)
    assert (spec.continual.epochs, spec.continual.lr_scale) == (epochs, 0.1)
