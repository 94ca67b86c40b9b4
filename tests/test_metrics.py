import csv
from types import SimpleNamespace

import numpy as np
import pytest

import gcdbench
from gcdbench import InputError
from gcdbench.engine.stages.scoring import effective_clusters, other_metrics
from gcdbench.metrics import accuracy
from support import METHODS, assert_identical, stored, tiny_config


def test_each_metric_on_a_case_worked_by_hand():
    # Known classes 0 and 1 have swapped clusters, and novel class 2 shares one with class 0.
    truth, clusters = np.array([0, 0, 0, 1, 1, 1, 2, 2]), np.array([1, 1, 1, 0, 0, 1, 1, 1])
    assert accuracy(truth, clusters, truth < 2).model_dump() == pytest.approx(
        {"all": 62.5, "known": 500 / 6, "novel": 0}
    )
    entropies = [-sum(n / 8 * np.log(n / 8) for n in sizes) for sizes in ([3, 3, 2], [6, 2], [3, 2, 1, 2])]
    chance = 7 * 16 / 28  # pairs that share a class, times those that share a cluster, over all
    assert other_metrics(truth, clusters, truth < 2, names_known_classes=True) == pytest.approx(
        {
            "balanced_all": 500 / 9,
            "balanced_known": 250 / 3,
            "balanced_novel": 0,
            "v1_all": 87.5,
            "v1_known": 500 / 6,
            "v1_novel": 100,
            "known_unmatched": 100 / 6,
            "nmi": 200 * (1 - entropies[2] / (entropies[0] + entropies[1])),
            "ari": 100 * (5 - chance) / ((7 + 16) / 2 - chance),
        }
    )


def test_a_subset_with_no_image_has_no_score():
    given = np.array([0, 1]), np.array([5, 5]), np.array([True, True])
    assert accuracy(*given).model_dump() == {"all": 50, "known": 50, "novel": None}
    metrics = other_metrics(*given, names_known_classes=True)
    assert {name for name, value in metrics.items() if value is None} == {"balanced_novel", "v1_novel"}


def test_effective_clusters_counts_equal_ones_and_discounts_tiny_ones():
    def unlabelled(assignments):
        labels = np.full(len(assignments), -1)
        return effective_clusters(assignments, SimpleNamespace(visible=SimpleNamespace(labels=labels)))

    assert unlabelled(np.arange(40) % 8) == pytest.approx(8)
    assert unlabelled(np.array([0] * 1000 + [1, 2, 3])) < 1.1


def test_the_leaderboard_has_unmatched_accuracy_only_where_clusters_name_classes(out):
    gcdbench.run(
        tiny_config(grid={"evaluator": ["classifier", "kmeans", "ss-kmeans", "mean-shift-ward"]}), out
    )
    with (out / "leaderboard.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert {row["evaluator"] for row in rows if row["known_unmatched"]} == {"classifier", "ss-kmeans"}
    assert all(float(row["v1_all"]) >= float(row["all"]) for row in rows)
    assert "held_out_all" not in rows[0]


@pytest.mark.slow
@pytest.mark.parametrize("method", [*METHODS, "frozen"])
def test_the_held_out_split_is_scored_under_its_own_name_and_changes_no_training(method, fake_cub, tmp_path):
    # With a copy of each unlabelled image as the held-out split, both accuracies must be equal.
    config = tiny_config(method=method, dataset="cub", dataset__root=fake_cub, dataset__known_classes=2)
    config["evaluator"] = "classifier" if method in ("simgcd", "legogcd", "sptnet") else "kmeans"
    (plain,) = gcdbench.run(config, tmp_path / "plain").records
    with (tmp_path / "plain" / "runs" / plain.hash / "assignments.csv").open() as file:
        unlabelled = [row["image"] for row in csv.DictReader(file) if row["label"] == "-1"]
    columns = {"images.txt": unlabelled, "image_class_labels.txt": [int(name[:3]) for name in unlabelled]}
    for name, added in (columns | {"train_test_split.txt": [0] * len(unlabelled)}).items():
        training = [line for row, line in enumerate((fake_cub / name).read_text().splitlines()) if row % 7]
        (fake_cub / name).write_text(
            "\n".join(training + [f"{100 + row} {each}" for row, each in enumerate(added)])
        )

    outcome = gcdbench.run(config | {"held_out": True}, tmp_path / "both")
    (both,) = outcome.records
    assert (both.training, both.scores) == (plain.training, plain.scores)
    assert_identical(stored(tmp_path / "both", both, "weights"), stored(tmp_path / "plain", plain, "weights"))
    assert {subset: both.metrics[f"held_out_{subset}"] for subset, _ in both.scores} == dict(both.scores)
    assert outcome.leaderboard["held_out_all"][0] == round(both.scores.all, 2)


def test_the_held_out_split_is_the_test_images_and_needs_no_new_training(cli, fake_cub, out):
    config = tiny_config(dataset="cub", dataset__root=str(fake_cub), dataset__known_classes=2)
    (record,) = gcdbench.run(config, out).records
    (task,) = gcdbench.plan(config | {"held_out": True}, out).tasks
    assert record.training not in task.stages
    (record,) = gcdbench.run(config | {"held_out": True}, out).records
    assert record.metrics["held_out_all"] in (25, 50, 75, 100)
    assert "Held-out All" in cli("leaderboard", out)[1]


def test_a_dataset_without_a_held_out_split_says_so(out):
    with pytest.raises(InputError, match="held_out: the dataset 'digits' has no held-out split"):
        gcdbench.plan(tiny_config(held_out=True), out)
