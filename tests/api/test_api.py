"""The Python interface, and the parts that can be used alone."""

import copy
import tomllib
import warnings

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.base import clone
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer
from sklearn.utils.estimator_checks import check_estimator
from timm.models.vision_transformer import VisionTransformer

import gcdbench
from gcdbench import InputError, RunSpec, cluster, metrics
from gcdbench.components.network.inputs import Inputs
from gcdbench.congcd import Context, add_consensus, consensus_ffn
from gcdbench.core import registry
from support import (
    ROOT,
    VARIANTS,
    blobs,
    code_blocks,
    scramble,
    stored,
    tiny_config,
    tiny_encoder,
    tiny_run,
    tiny_spec,
)

CLUSTERERS = [getattr(cluster, name) for name in cluster.__all__]
QUICK = {"primitives": {"epochs": 20, "decoder_width": 16, "lr": 0.01}, "fit": {"steps": 2}}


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


def vit(backbone="tiny-reg"):
    return registry.build("backbone", tiny_spec(backbone=backbone).backbone).load()


def quick_settings(variant):
    return {name: QUICK[name] for name in QUICK if name in registry.get("ffn", variant).Params.model_fields}


@pytest.mark.parametrize("init", ["beside", "fitted"])
@pytest.mark.parametrize("variant", VARIANTS[1:])
def test_one_call_gives_a_timm_vit_the_benchmarks_network(variant, init):
    model, pixels = vit(), torch.randn(6, 3, 16, 16)
    quick = quick_settings(variant)
    added = add_consensus(model, pixels, variant, init=init, **quick)
    scramble(added.blocks, 0.05)
    encoder = tiny_encoder(backbone="tiny-reg", ffn=variant, ffn__init=init)
    state = {
        name.replace(".0.gamma", ".gamma") if name.count(".") == 3 else name: value
        for name, value in added.blocks.state_dict().items()
    }
    encoder.tail.blocks.load_state_dict(state)
    encoder.primitives = added.primitives
    torch.testing.assert_close(model(pixels), encoder(Inputs(pixels=pixels)).features, atol=1e-4, rtol=1e-4)


def test_the_patched_vit_trains_saves_and_loads():
    def new():
        return VisionTransformer(
            img_size=16, patch_size=4, embed_dim=16, depth=3, num_heads=2, num_classes=5, drop_path_rate=0.5
        ).double()

    model, pixels = new(), torch.randn(8, 3, 16, 16, dtype=torch.float64)
    loader = torch.utils.data.DataLoader(list(zip(pixels, range(8), strict=True)), batch_size=3)
    added, fresh = add_consensus(model, loader, K=3, **QUICK), new()
    untrained = add_consensus(fresh, K=3, **QUICK)
    assert model.training
    assert not torch.equal(model(pixels), model(pixels))  # stochastic depth is kept
    model.eval()(pixels).square().sum().backward()
    assert all((weight.grad is None) == ("primitives" in name) for name, weight in model.named_parameters())
    patches = model.blocks[:1](model._pos_embed(model.patch_embed(pixels)))[:, 1:]
    assert added.primitives.loss(patches) < 0.9 * untrained.primitives.loss(patches)

    with pytest.warns(UserWarning, match="primitives are untrained"):
        fresh(pixels)
    fresh.load_state_dict(model.state_dict())
    with warnings.catch_warnings(action="error"):
        torch.testing.assert_close(copy.deepcopy(fresh).eval()(pixels), model(pixels))


@pytest.mark.parametrize("variant", ["consensus", "moe", "consensus-no-scheduler"])
def test_a_state_dict_of_the_released_default_start_gives_the_outputs_that_it_gave(variant):
    pixels, old = torch.randn(4, 3, 16, 16), vit()
    quick = quick_settings(variant)
    for weight in add_consensus(old, pixels, variant, init="slice", **quick).blocks.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    for _ in range(2):  # the second time, the state dict is one that was saved again
        new = vit()
        add_consensus(new, variant=variant, **quick)
        new.load_state_dict(old.state_dict())
        torch.testing.assert_close(new.eval()(pixels), old.eval()(pixels))
        old = new

    named = vit()
    add_consensus(named, variant=variant, init="fitted", **quick)
    with pytest.raises(RuntimeError, match="fitted_start"):
        named.load_state_dict(old.state_dict())


def test_what_cannot_take_congcd_is_refused_and_left_as_it_was():
    patched = vit()
    add_consensus(patched)
    for model, settings, message in [
        (torch.nn.Linear(2, 2), {}, "Expected a timm VisionTransformer"),
        (patched, {}, "has ConGCD already"),
        (vit(), {"blocks": 4}, "only 3"),
        (vit(), {"k": 4}, "Did you mean 'K'"),
        (vit(), {"images": []}, "there is none"),
    ]:
        before = list(model.state_dict())
        with pytest.raises(InputError, match=message):
            add_consensus(model, **settings)
        assert list(model.state_dict()) == before


def test_the_ffn_works_alone():
    ffn, z = consensus_ffn(vit().blocks[0].mlp, K=3), torch.randn(2, 17, 16)
    masks = torch.rand(2, 16, 3).softmax(dim=-1)
    assert ffn(z, Context(1, z[:, 1:], masks)).tokens.shape == z.shape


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
