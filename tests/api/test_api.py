"""The Python interface, and the parts that can be used alone."""

import tomllib

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.base import clone
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer
from sklearn.utils.estimator_checks import check_estimator

import gcdbench
from gcdbench import InputError, RunSpec, cluster, metrics
from support import (
    ROOT,
    blobs,
    code_blocks,
    stored,
    tiny_config,
    tiny_run,
    tiny_spec,
)

CLUSTERERS = [getattr(cluster, name) for name in cluster.__all__]


def test_every_public_name_can_be_imported():
    for name in gcdbench.__all__:
        value = getattr(gcdbench, name)
        assert all(hasattr(value, each) for each in getattr(value, "__all__", ()))
        assert value.__name__.rpartition(".")[2] == name


def test_specs_run_as_their_config_would_and_come_back_as_a_table(out):
    config = tiny_config(seeds=[0, 1], grid={"ffn": ["standard", "moe"]})
    specs = gcdbench.make_specs(config)
    (first,) = gcdbench.run(specs[0], out).records
    assert [run.done for run in gcdbench.plan(config, out).runs] == [True, False, False, False]
    gcdbench.run((spec for spec in specs * 2), out)
    table = gcdbench.load_results(out, out).set_index(["ffn", "seed"])
    assert len(table) == 4
    row = table.loc["standard", 0]
    assert (row["hash"], row["all"], row["training.epochs"]) == (first.hash, first.scores.all, 2)
    for wrong, more in (([], {}), ([config], {}), (None, {}), (specs, {"overrides": ["seeds=1"]})):
        with pytest.raises(InputError):
            gcdbench.run(wrong, out, **more)


def test_a_loaded_model_gives_its_patches_attention_and_masks_on_request(out):
    specs = [tiny_spec(backbone="tiny-reg", addons=["vpt"], ffn=ffn) for ffn in ("standard", "consensus")]
    plain, model = (
        gcdbench.load_model(out / "runs" / each.hash) for each in gcdbench.run(specs, out).records
    )
    pixels, last = torch.randn(2, 3, 16, 16), []
    usual = model(pixels)
    model.encoder.tail.norm.register_forward_hook(lambda norm, given, tokens: last.append(tokens))
    found = model(pixels, patches=True, attention=True, masks=True)
    torch.testing.assert_close(found.pop("patches"), last[0][:, 3:])
    attention, masks = found.pop("attention"), found.pop("masks")
    assert (attention.shape, masks.shape) == ((2, 2, 3 + 5 + 16), (2, 16, 8))
    torch.testing.assert_close(
        [attention.sum(dim=2), masks.sum(dim=2)], [torch.ones(2, 2), torch.ones(2, 16)]
    )
    torch.testing.assert_close([found, model(pixels)], [usual, usual])
    with pytest.raises(InputError, match="no primitives"):
        plain(pixels, masks=True)


def test_stored_features_come_with_their_images_names(out):
    (record,) = gcdbench.run(tiny_config(training__views="live"), out).records
    features, model = (
        load(out / "runs" / record.hash) for load in (gcdbench.load_features, gcdbench.load_model)
    )
    pictures = tiny_run(out).split.visible.images.pictures[::-7]
    expected = model(model.preprocess([picture.open() for picture in pictures]))["features"]
    np.testing.assert_allclose(features.loc[[each.name for each in pictures]], expected, atol=1e-4)
    assert gcdbench.load_features(out, "logits").shape == (80, 10)
    with pytest.raises(InputError, match="Choices: features, logits"):
        gcdbench.load_features(out, "projections")


@pytest.mark.parametrize("changes", [{"ffn": "consensus"}, {"method": "sptnet"}], ids=str)
def test_a_loaded_model_gives_its_runs_outputs(changes, out):
    changes = changes | {"training__views": "live"}
    (record,) = gcdbench.run(tiny_config(**changes), out).records
    model = gcdbench.load_model(gcdbench.load_results(out)["run"][0])
    first, *others = (
        picture.open() for picture in tiny_run(out, **changes).split.visible.images.pictures[:5]
    )
    first.save("first.png")
    expected = {name: rows[:5] for name, rows in stored(out, record, "outputs").items()}
    torch.testing.assert_close(
        model(model.preprocess(["first.png", *others])), expected, atol=1e-4, rtol=1e-4
    )
    assert (model.record, model.training) == (record, False)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("clusterer", CLUSTERERS)
def test_a_clusterer_passes_scikit_learns_checks(clusterer):
    class Unlabelled(clusterer):
        """The checks give every row a class, as a `y` that they expect to be ignored."""

        def fit(self, X, y=None):
            return super().fit(X)

    globals()["Unlabelled"], Unlabelled.__qualname__ = Unlabelled, "Unlabelled"  # for pickle
    check_estimator(Unlabelled(n_clusters=3))


@pytest.mark.parametrize("clusterer", CLUSTERERS)
def test_a_clusterer_works_in_a_pipeline_with_minus_one_for_unlabelled(clusterer):
    rows, labels, truth = (each.numpy() for each in blobs())
    found = clone(make_pipeline(Normalizer(), clusterer(6))).fit_predict(rows, labels)
    assert metrics.accuracy(truth, found, truth < 3).all == 100


@pytest.mark.parametrize("clusterer", [cluster.SemiSupervisedKMeans, cluster.BalancedSemiSupervisedKMeans])
def test_known_classes_keep_their_own_numbers(clusterer):
    rows, labels, truth = blobs()
    rows, labels = Normalizer().transform(rows), np.array([1, 70, 4, -1])[labels]
    fitted = clusterer(6, random_state=0).fit(rows.tolist(), labels.astype(float))
    assert (fitted.labels_[truth < 3] == np.array([1, 70, 4])[truth[truth < 3]]).all()
    assert set(fitted.labels_[truth >= 3]) == {0, 2, 3}
    assert (fitted.predict(rows) == fitted.labels_).all()
    for count, y, message in [
        (2, labels, "has 3 classes"),
        (7, truth, "No row is left"),
        (6, labels[1:], "one label for each row"),
        (6, labels - 1, "whole numbers"),
        (6, labels.astype(str), "whole numbers"),
    ]:
        with pytest.raises(ValueError, match=message):
            clusterer(count).fit(rows, y)


def test_metrics_take_lists_names_and_ones_for_true():
    scores = metrics.accuracy(["cat", "cat", "owl", "owl"], [-1, -1, 7, -1], [1, 1, 0, 0])
    assert (scores.all, scores.known, scores.novel) == (75, 100, 50)
    with pytest.raises(ValueError, match="got shapes"):
        metrics.accuracy([0, 1], [0], [True, False])


@pytest.mark.slow
def test_the_manuals_python_runs(monkeypatch):
    monkeypatch.setattr(gcdbench, "run_grid", gcdbench.run)  # Ray has its own tests
    Image.new("RGB", (40, 30), "grey").save("bird.jpg")
    names = {}
    for block in code_blocks("docs/python.md", "python"):
        exec(block, names)
    assert isinstance(names["spec"], RunSpec)
    assert names["scores"].all > 50


def test_the_command_shows_the_packages_version(cli):
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["version"]
    assert cli("--version") == (0, f"gcdbench {declared}\n")
