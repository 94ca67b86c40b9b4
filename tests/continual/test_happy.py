"""Happy's parts against the values that its authors' code gives."""

import ast
import inspect

import pytest
import torch
import torch.nn.functional as F

from gcdbench import extend, losses
from gcdbench.components.clustering.kmeans import Clustering
from gcdbench.components.hooks import ContinualStage
from gcdbench.components.network.tail import Encoded
from gcdbench.extend import Batch, Epoch, Happy, Setup
from gcdbench.methods import happy
from golden_values import Gives, assert_meets, gradient, leaf, loss_of, summed
from support import golden

WIDTH = 10


def case(name):
    file = golden("happy_loss")
    return file["params"]["cases"][name], file["inputs"][name], file["expected"][name]


def happy_with(classifier, earlier, previous=None, **params):
    stage = ContinualStage(int(earlier > 0), earlier, previous)
    setup = Setup(None, len(classifier[0]), 16, 4, earlier, len(classifier), 100, 10, _stage=stage)
    method = Happy(Happy.Params(name="happy", hidden_width=8, **params), setup)
    method.prototypes.weight.data = torch.tensor(classifier)
    return method


@pytest.mark.parametrize("name", ["recipe", "other_weights", "one_new_class"])
def test_the_loss_of_a_later_stage(name, monkeypatch):
    given, inputs, expected = case(name)
    params = {f"entropy_{part}": given[f"entropy_{part}_weight"] for part in ("between", "old", "new")}
    params |= {key: given[key] for key in ("replay_weight", "feature_distillation_weight", "radius_scale")}
    params["later_teacher_temperature"] = given["teacher_temperature"]
    earlier, before = given["num_earlier_classes"], {"features": torch.tensor(inputs["previous_features"])}
    method = happy_with(inputs["classifier"], earlier, lambda _: before, **{} if name == "recipe" else params)
    features, projections = leaf(inputs["features"]), leaf(inputs["projections"])
    method.projector = Gives(projections)
    method.means[:earlier] = F.normalize(torch.tensor(inputs["class_means"]), dim=1)
    method.radius.fill_(inputs["radius"])

    def given_classes(probabilities, count, replacement):
        assert torch.equal(probabilities, method.replay_probabilities())
        assert (count, replacement) == (len(features), True)
        return torch.tensor(inputs["replay_classes"])

    monkeypatch.setattr(torch, "multinomial", given_classes)
    monkeypatch.setattr(torch, "randn_like", lambda _: torch.tensor(inputs["replay_noise"]))
    logits = []
    method.prototypes.register_forward_hook(lambda module, _, output: logits.append(output))
    batch = Batch(None, None, torch.full((len(features),), -1), 0, 0)
    values, total = summed(method.loss(Encoded(features, None, None, None, {}), batch))

    assert len(values) == 7
    for term, value in values.items():
        assert_meets(value, expected["infonce" if term == "nce" else term])
    assert_meets(total, expected["total"])
    rows = method.prototypes.weight
    sources = {"logits": logits[0], "projections": projections, "features": features, "classifier": rows}
    for source, tensor in sources.items():
        assert_meets(gradient(total, tensor), expected[f"grad_{source}"])
    assert_meets(gradient(values["replay"], rows), expected["grad_classifier_of_replay"])


def test_the_loss_of_stage_0():
    given, inputs, expected = case("stage_0")
    method = happy_with(inputs["classifier"], 0, entropy_weight=given["memax_weight"])
    features, projections = leaf(inputs["features"]), leaf(inputs["projections"])
    method.projector = Gives(projections)
    values, total = loss_of(method, inputs, features=features)
    names = {"nce": "infonce", "entropy": "memax", "classification": "supervised_ce"}
    for term, value in values.items():
        assert_meets(value, expected[names.get(term, term)])
    assert_meets(total, expected["total"])
    sources = {"projections": projections, "features": features, "classifier": method.prototypes.weight}
    for source, tensor in sources.items():
        assert_meets(gradient(total, tensor), expected[f"grad_{source}"])


@pytest.mark.parametrize("name", ["memory", "memory_with_unused_output"])
@torch.no_grad()
def test_the_class_memory(name):
    given, inputs, expected = case(name)
    known, rows = given["num_known_classes"], inputs["classifier"]
    params = {"hardness_temperature": given["hardness_temperature"]}

    def next_stage(ended, classifier, wanted):
        method = happy_with(classifier, len(ended.means), **params)
        method.means[: len(ended.means)], method.radius = ended.means, ended.radius
        assert_meets(ended.means, wanted["class_means"])
        assert_meets(ended.radius, wanted["radius"])
        assert_meets(method.replay_probabilities(), wanted["replay_probabilities"])
        return method

    first = happy_with(rows[:known], 0, **params)
    first.end_stage({"features": torch.tensor(inputs["features"])}, torch.tensor(inputs["labels"]))
    second = next_stage(first, rows, expected["after_stage_0"])
    outputs = second.predict(Encoded(torch.tensor(inputs["stage_features"]), None, None, None, {}), None)
    assert outputs["logits"].argmax(dim=1).tolist() == expected["after_stage_1"]["predictions"]
    second.end_stage(outputs, torch.full((len(inputs["stage_features"]),), -1))
    next_stage(second, [*rows, rows[0]], expected["after_stage_1"])


@pytest.mark.parametrize("name", ["new_rows", "one_new_row"])
@torch.no_grad()
def test_the_new_prototypes(name, monkeypatch):
    _, inputs, expected = case(name)
    earlier = inputs["previous_classifier"]
    method = happy_with([*earlier, *inputs["fresh_rows"]], len(earlier))

    def given_centres(points, clusters, seed):
        assert clusters == len(inputs["centres"])
        assert_meets(points.norm(dim=1), [1.0] * len(points))
        return Clustering(None, torch.tensor(inputs["centres"]), 0)

    monkeypatch.setattr(happy, "kmeans", given_centres)
    projector = method.projector[0].weight.clone()
    method.start_stage(Epoch(0, None, None, lambda: {"features": torch.randn(20, WIDTH)}, None))
    assert_meets(method.prototypes.weight, expected["classifier"])
    assert not torch.equal(projector, method.projector[0].weight)


def test_it_uses_only_public_names():
    imports = [node for node in ast.parse(inspect.getsource(happy)).body if isinstance(node, ast.ImportFrom)]
    names = {each.name for node in imports if node.module.startswith("gcdbench") for each in node.names}
    assert names - set(extend.__all__) == {"losses"}
    nodes = (
        node for node in ast.walk(ast.parse(inspect.getsource(happy))) if isinstance(node, ast.Attribute)
    )
    assert {node.attr for node in nodes if getattr(node.value, "id", "") == "losses"} <= set(losses.__all__)
