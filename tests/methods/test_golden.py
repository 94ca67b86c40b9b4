"""Against the outputs of the authors' own code, through the code that training uses."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from gcdbench import metrics
from gcdbench.components import wide_head
from gcdbench.components.clustering.matching import matched
from gcdbench.components.clustering.mean_shift import mean_shift, nearest_rows
from gcdbench.components.clustering.semi_supervised import best_of, seed_centres
from gcdbench.methods.selex import hierarchy
from gcdbench.methods.selex.method import soft_weights
from golden_values import Gives, assert_meets, gradient, leaf, loss_of, simgcd_params
from support import bare_method, build, golden


@pytest.fixture(params=[False, True], ids=["forming z", "from the Gram matrix"])
def both_paths(request, monkeypatch):
    monkeypatch.setattr(wide_head, "_gram_is_cheaper", lambda rows, width: request.param)


def wide_method(name, projections, **params):
    """Its head gives the projections, normalised."""
    width = projections.shape[1]
    method = bare_method(name, projection_width=width, output_width=width, **params)
    method.head.projector = Gives(projections)
    method.head.directions.weight.data = 0.58 * torch.eye(width)
    return method


def check_prototype_method(method, inputs, epoch, expected):
    z, logits = leaf(inputs["projections"]), leaf(inputs["logits"])
    method.projector, method.prototypes = Gives(z), Gives(logits)
    terms, total = loss_of(method, inputs, epoch)
    assert method.teacher_temperature(epoch) == pytest.approx(expected["teacher_temperature"])
    theirs = {
        "nce": "infonce",
        "entropy": "memax",
        "classification": "supervised_ce",
        "dual_view": "dual_view_kl",
        "local_entropy": "entropy_reg",
    }
    for name, value in terms.items():
        assert_meets(value, expected[theirs.get(name, name)])
    assert_meets(total, expected["total"])
    assert_meets(gradient(total, z), expected["grad_projections"])
    assert_meets(gradient(total, logits), expected["grad_logits"])
    return terms, logits


@pytest.mark.parametrize("name", ["simgcd", "sptnet"])
def test_golden_simgcd_loss(name):
    file = golden("simgcd_loss")
    method = bare_method(name, **simgcd_params(file["params"]))
    for case, expected in file["expected"].items():
        check_prototype_method(method, file["inputs"], file["params"]["cases"][case]["epoch"], expected)


def test_golden_legogcd_loss():
    file = golden("legogcd_loss")
    given, inputs = file["params"], file["inputs"]
    for case, expected in file["expected"].items():
        method = bare_method(
            "legogcd",
            known=given["num_old_classes"],
            classes=len(inputs["logits"][0]),
            confidence_threshold=given["confidence_threshold"],
            local_entropy_temperature=given["entropy_reg_temperature"],
            local_entropy_weight=float(given["entropy_reg_weight"]),
            prior_scale=given["prior_scale"],
            prior_momentum=given["prior_momentum"],
            **simgcd_params(given),
        )
        if (prior := given["cases"][case]["prior"]) != "initial":
            method.prior = torch.tensor(inputs[prior])
        assert_meets(method.prior, expected["prior_before"])
        logits, labels = torch.tensor(inputs["logits"]), torch.tensor(inputs["labels"]).repeat(2)
        rows = method.local_entropy(logits, (logits / given["student_temperature"]).softmax(dim=1), labels)
        assert_meets(rows, expected["entropy_reg_rows"])
        assert (rows != 0).tolist() == expected["selected"]

        terms, logits = check_prototype_method(method, inputs, given["cases"][case]["epoch"], expected)
        assert_meets(gradient(terms["dual_view"], logits), expected["grad_logits_dual_view_kl"])
        assert_meets(gradient(terms["local_entropy"], logits), expected["grad_logits_entropy_reg"])
        # The update is a thousandth of the prior, which the usual allowance would not notice.
        torch.testing.assert_close(method.prior, torch.tensor(expected["prior_after"]), atol=1e-7, rtol=1e-6)


@pytest.mark.usefixtures("both_paths")
def test_golden_gcd_loss():
    file = golden("gcd_loss")
    given, expected, z = file["params"], file["expected"], leaf(file["inputs"]["projections"])
    method = wide_method(
        "gcd",
        z,
        supervised_weight=given["sup_weight"],
        nce_temperature=given["infonce_temperature"],
        supcon_temperature=given["supcon_temperature"],
    )
    terms, total = loss_of(method, file["inputs"])
    assert_meets(terms["nce"], expected["infonce"])
    assert_meets(terms["supcon"], expected["supcon"])
    assert_meets(total, expected["total"])
    assert_meets(gradient(total, z), expected["grad_projections"])


@pytest.mark.usefixtures("both_paths")
def test_golden_selex_loss():
    file = golden("selex_loss")
    given, inputs = file["params"], file["inputs"]
    pseudo_labels = torch.tensor(inputs["pseudo_labels"])
    radii = [hierarchy.radii(torch.tensor(centres)) for centres in inputs["prototypes"].values()]
    for case, expected in file["expected"].items():
        z, epoch = leaf(inputs["projections"]), given["cases"][case]["epoch"]
        features, active = torch.tensor(inputs[given["cases"][case]["backbone"]]), expected["active_levels"]
        method = wide_method(
            "selex",
            z,
            known=given["num_old_classes"],
            classes=given["num_old_classes"] + given["num_new_classes"],
            epochs=5 * given["epochs_per_level"],
            smoothing=float(given["smoothing"]),
            temperature=given["unsupervised_temperature"],
            supcon_temperature=given["supcon_temperature"],
            supervised_weight=given["sup_weight"],
        )
        method.pseudo_labels = pseudo_labels
        method.radii = torch.stack([each[labels] for each, labels in zip(radii, pseudo_labels, strict=True)])
        terms, total = loss_of(method, inputs, epoch, features)

        assert method.active_levels(epoch) == active
        for got, wanted in zip(radii, expected["radii"].values(), strict=True):
            assert_meets(got, wanted)
        assert_meets(soft_weights(features, method.radii[:active].repeat(1, 2)), expected["soft_weights"])
        assert_meets(terms["unsupervised"], expected["unsupervised"])
        assert_meets(terms["supcon"], expected["supcon_labelled"])
        levels = torch.stack([terms[f"supcon_level_{level}"] for level in range(active)])
        assert_meets(levels, expected["supcon_levels"])
        assert_meets(total, expected["total"])
        assert_meets(gradient(total, z), expected["grad_projections"])


def test_golden_cms_loss():
    file = golden("cms_loss")
    given, expected, z = file["params"], file["expected"], leaf(file["inputs"]["projections"])
    method = wide_method(
        "cms",
        z,
        neighbours=given["k"],
        strength=given["alpha"],
        temperature=given["temperature"],
        supcon_temperature=given["supcon_temperature"],
        supervised_weight=given["sup_weight"],
    )
    method.bank = torch.tensor(file["inputs"]["bank"])
    terms, total = loss_of(method, file["inputs"])
    unit = F.normalize(z)
    assert nearest_rows(unit, method.bank, given["k"]).tolist() == expected["neighbours"]
    assert_meets(mean_shift(unit, method.bank, given["k"], given["alpha"]), expected["shifted"])
    assert_meets(terms["mean_shift"], expected["mean_shift_loss"])
    assert_meets(terms["supcon"], expected["supcon"])
    assert_meets(total, expected["total"])
    assert_meets(gradient(total, z), expected["grad_projections"])


def test_golden_cms_inference():
    file = golden("cms_inference")
    given, inputs = file["params"], file["inputs"]
    rows, truth, labelled = (torch.tensor(inputs[name]) for name in ("features", "targets", "is_labelled"))
    labels, clusters = torch.where(labelled, truth, -1), given["num_clusters"]
    evaluator = build(
        "evaluator",
        "mean-shift-ward",
        neighbours=given["k"],
        strength=given["alpha"],
        rounds=given["max_iterations"],
    )

    def unlabelled_accuracy(assignments):
        return matched(truth[~labelled].numpy(), assignments[~labelled].numpy()).mean()

    rounds = list(evaluator.rounds(rows, labels, clusters))
    for case, expected in file["expected"].items():
        at_once = given["cases"][case]["batch_size"] >= len(rows)
        # From its second shift on, the original overwrites rows batch by batch. That accident is not copied.
        compared = slice(None if at_once else 2)
        for got, wanted in zip(rounds[compared], expected["iterations"][compared], strict=True):
            assert_meets(got.points, wanted["features"])
            assert got.assignments.tolist() == wanted["labels"]
            assert got.score == pytest.approx(wanted["labelled_acc"], abs=1e-9)
            assert unlabelled_accuracy(got.assignments) == pytest.approx(wanted["unlabelled_acc"], abs=1e-9)
        if at_once:
            reported = unlabelled_accuracy(evaluator.assign(rows, labels, clusters, None))
            assert reported == pytest.approx(expected["reported_unlabelled_acc"], abs=1e-9)


def sptnet_of(sizes, **params):
    side = sizes["image_size"]
    frame = {"frame": sizes["border_width"] / side} | params
    return bare_method(
        "sptnet", image_size=side, patch_size=sizes["patch_size"], rim=sizes["patch_prompt_width"], **frame
    )


def test_golden_sptnet_prompt():
    file = golden("sptnet_prompt")
    given, expected = file["params"], file["expected"]
    inputs = {name: torch.tensor(values) for name, values in file["inputs"].items()}
    images, width = inputs["images"], given["border_width"]
    border = torch.zeros_like(images[0])
    border[:, :width], border[:, -width:] = inputs["border_top"], inputs["border_bottom"]
    border[:, width:-width, :width], border[:, width:-width, -width:] = (
        inputs["border_left"],
        inputs["border_right"],
    )

    method, without_frame = sptnet_of(given), sptnet_of(given, frame=0.0)
    patch, frame = method.prompt

    def where(prompt):
        return (
            torch.zeros(border.numel(), dtype=torch.bool).index_fill(0, prompt.places, True).view_as(border)
        )

    patch.values.data = without_frame.prompt[0].values.data = inputs["patch_prompt"][where(patch)]
    frame.values.data = border[where(frame)]
    assert where(patch)[0].int().tolist() == expected["patch_mask"]
    assert_meets(without_frame.change_pixels(images, None), expected["patch_only"])
    assert_meets(frame(images), expected["border_only"])
    prompted = method.change_pixels(images, None)
    assert_meets(prompted, expected["border_then_patch"])

    (prompted.square().sum() / 2).backward()
    on_patch, on_frame = (
        torch.zeros_like(border).masked_scatter(where(each), each.values.grad) for each in method.prompt
    )
    assert_meets(on_patch, expected["grad_patch_prompt"])
    assert_meets(on_frame[:, width:-width, :width], expected["grad_border_left"])
    for sizes, counts in ((given, expected["counts"]), (given["full_size"], expected["counts_full_size"])):
        assert [len(each.values) for each in sptnet_of(sizes).prompt] == [
            counts["patch_effective"],
            counts["border"],
        ]


@pytest.mark.parametrize(
    ("form", "measure"),
    [("v2", metrics.accuracy), ("v2b", metrics.balanced_accuracy), ("v1", metrics.v1_accuracy)],
)
def test_golden_accuracy(form, measure):
    file = golden("accuracy")
    for case, given in file["inputs"].items():
        scores = measure(
            np.array(given["y_true"]), np.array(given["y_pred"]), np.array(given["is_old"], bool)
        )
        expected = file["expected"][case][form]
        assert [scores.all / 100, scores.known / 100, scores.novel / 100] == pytest.approx(
            [expected["all"], expected["old"], expected["new"]], abs=1e-9
        ), case


def check_kmeans(file, case, name, **params):
    """Gives every iteration."""
    given, inputs, expected = file["params"], file["inputs"], file["expected"][case]
    points = torch.tensor(inputs["labelled_features"] + inputs["unlabelled_features"])
    classes, targets = torch.tensor(inputs["labelled_targets"]).unique(return_inverse=True)
    labels = torch.cat([targets, torch.full((len(points) - len(targets),), -1)])
    start = seed_centres(points, labels, given["k"], np.random.default_rng(0))
    start[len(classes) :] = torch.tensor(inputs["initial_new_centres"])
    iterations = given["cases"][case]["max_iterations"]
    evaluator = build("evaluator", name, iterations=iterations, tolerance=given["tolerance"], **params)
    trace = list(evaluator.attempt(points, labels, start))
    result = best_of(lambda *_: trace, points, labels, given["k"], np.random.default_rng(0))
    assert result.assignments.tolist() == expected["labels"]
    assert_meets(result.centres, expected["centres"])
    assert_meets(result.inertia, expected["inertia"])
    return trace


def test_golden_ss_kmeans():
    file = golden("ss_kmeans")
    for case, expected in file["expected"].items():
        trace = check_kmeans(file, case, "ss-kmeans")
        assert_meets([step.inertia for step in trace], expected["inertia_per_iteration"])


def test_golden_balanced_kmeans():
    file = golden("balanced_kmeans")
    for case, expected in file["expected"].items():
        balance = file["params"]["cases"][case]["cluster_size"] is not None
        trace = check_kmeans(file, case, "balanced-ss-kmeans", balance=balance)
        assert_meets([step.inertia for step in trace], [step["inertia"] for step in expected["trace"]])
        assert [step.assignments.tolist() for step in trace] == [step["labels"] for step in expected["trace"]]
