"""Hidden labels reach the scorer alone, even through the order of rows. Each check has a leaky control."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import gcdbench
from gcdbench.components.clustering.matching import matched
from gcdbench.components.evaluators.ss_kmeans import SemiSupervisedKMeans
from gcdbench.core import registry
from gcdbench.data.split import load_split
from gcdbench.engine.stages import chain as binding
from gcdbench.methods.simgcd import SimGCD
from support import METHODS, blobs, build, stored, tiny_config


class Scrambling:
    """Runs a config twice with fresh caches, the second time with other hidden labels."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.monkeypatch = folder, monkeypatch

    def differences(self, config):
        runs = list(zip(self._run(config, scramble=False), self._run(config, scramble=True), strict=True))
        assert runs
        changed = set()
        for (record, weights, assignments), (other, other_weights, other_assignments) in runs:
            assert record.metrics != other.metrics, "the scorer did not see the scrambling"
            if not all(torch.equal(weights[name], other_weights[name]) for name in weights):
                changed.add("weights")
            if assignments != other_assignments:
                changed.add("assignments")
        return changed

    def _run(self, config, scramble):
        def load(dataset, **options):
            split = load_split(dataset, **options)
            truth, hidden, visible = split.truth.copy(), split.visible.labels < 0, split.visible
            if scramble:
                truth[hidden] = np.random.default_rng(0).integers(13, size=hidden.sum())
                if config.get("num_classes", "given") != "given":
                    visible = replace(visible, num_classes=13)  # the true count is a hidden label too
            self.truth = torch.tensor(truth)
            return replace(split, truth=truth, visible=visible, class_names=[*split.class_names, *"abc"])

        out = self.folder / f"scrambled {scramble}"
        self.monkeypatch.setattr(binding, "load_split", load)
        self.monkeypatch.setenv("GCDBENCH_CACHE", str(out / "cache"))
        outcome = gcdbench.run(config, out)
        assert not outcome.failures
        return [
            (each, stored(out, each, "weights"), (out / "runs" / each.hash / "assignments.csv").read_text())
            for each in outcome.records
        ]


@pytest.fixture
def scrambling(tmp_path, monkeypatch):
    return Scrambling(tmp_path, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("method", [*METHODS, "frozen"])
def test_scrambled_hidden_labels_change_no_weight_or_assignment(method, scrambling):
    outputs = registry.get("method", method).outputs
    evaluators = [name for name in registry.names("evaluator") if build("evaluator", name).output in outputs]
    config = tiny_config(
        method=method, ffn="consensus", training__eval_every=1, grid={"evaluator": evaluators}
    )
    assert scrambling.differences(config) == set()


@pytest.mark.slow
@pytest.mark.parametrize("method", ["simgcd", "cms"])
@pytest.mark.parametrize("count", [8, *registry.names("estimator")])
def test_nor_do_they_or_the_true_count_when_it_is_not_given(count, method, scrambling):
    setting = {"num_classes": 8} if count == 8 else {"num_classes": "estimate", "estimator": count}
    assert scrambling.differences(tiny_config(method=method, training__eval_every=1, **setting)) == set()


def test_control_a_method_that_peeks_is_caught(scrambling, register):
    @register("method", "peeks")
    class Peeks(SimGCD):
        def loss(self, encoded, batch):
            return super().loss(encoded, replace(batch, labels=scrambling.truth[batch.images] % 10))

    assert "weights" in scrambling.differences(tiny_config(method="peeks"))


def test_control_an_evaluator_that_peeks_is_caught(scrambling, register):
    @register("evaluator", "peeks")
    class Peeks(SemiSupervisedKMeans):
        def assign(self, rows, labels, clusters, random):
            first_hidden = (labels < 0).nonzero()[:10]
            labels[first_hidden] = scrambling.truth[first_hidden] % clusters
            return super().assign(rows, labels, clusters, random)

    assert scrambling.differences(tiny_config(evaluator="peeks")) == {"assignments"}


def keeps_row_order(name):
    rows, labels, truth = blobs()
    assignments = build("evaluator", name).assign(rows, labels, 6, np.random.default_rng(0))
    return matched(truth.numpy(), assignments.numpy()).all()


@pytest.mark.parametrize("name", registry.names("evaluator"))
def test_clusters_come_back_in_the_order_of_interleaved_rows(name):
    assert keeps_row_order(name)


def test_control_a_clusterer_that_returns_labelled_rows_first_is_caught(register):
    @register("evaluator", "labelled-first")
    class LabelledFirst(SemiSupervisedKMeans):
        def assign(self, rows, labels, clusters, random):
            order = (labels < 0).int().argsort(stable=True)
            return super().assign(rows[order], labels[order], clusters, random)

    assert not keeps_row_order("labelled-first")
