"""HypCD, DebGCD, ProtoGCD, EAGC and BIA against the outputs of their authors' code."""

import pytest
import torch
from torch import nn

from gcdbench.components.addons.bia import BIA
from gcdbench.components.addons.eagc import EAGC
from gcdbench.components.addons.eagc.reference import ReferenceModel
from gcdbench.config.spec import TrainingSpec
from gcdbench.engine.train.loop import Trainer
from gcdbench.engine.train.model import Model
from gcdbench.extend import Encoded, Setup
from gcdbench.methods.selex import hierarchy
from golden_values import Gives, assert_meets, batch_of, gradient, leaf, loss_of, simgcd_params, summed
from support import bare_method, golden

THEIR_NAMES = {
    "nce": "infonce",
    "nce_angle": "infonce_angle",
    "nce_distance": "infonce_distance",
    "entropy": "memax",
    "classification": "supervised_ce",
}


def cases(name):
    file = golden(name)
    for case, expected in file["expected"].items():
        yield file["params"] | file["params"]["cases"][case], file["inputs"], expected


def check_terms(terms, total, expected):
    for name, value in terms.items():
        assert_meets(value, expected[THEIR_NAMES.get(name, name)])
    assert_meets(total, expected["total"])


def load_layers(network, values):
    for index, layer in enumerate(each for each in network if type(each) is nn.Linear):
        layer.weight.data = torch.tensor(values[f"weight_{index}"])
        layer.bias.data = torch.tensor(values[f"bias_{index}"])


def outputs_of(module):
    """A list that will hold what the module returns."""
    seen = []
    module.register_forward_hook(lambda module, inputs, output: seen.append(output))
    return seen


def ball_params(given):
    return {
        "curvature": given["curvature"],
        "clip_radius": given["clip_radius"],
        "distance_weight": given["max_distance_weight"],
        "epochs": given["ramp_epochs"],
        "supervised_weight": given["sup_weight"],
        "supcon_temperature": given["supcon_temperature"],
    }


def test_golden_hypgcd_loss():
    for given, inputs, expected in cases("hypgcd_loss"):
        method = bare_method("hyp-gcd", nce_temperature=given["infonce_temperature"], **ball_params(given))
        method.projector = Gives(z := leaf(inputs[given["projections"]]))
        terms, total = loss_of(method, inputs, given["epoch"])
        check_terms(terms, total, expected)
        assert_meets(points := method.ball.embed(z), expected["ball_points"])
        assert_meets(method.ball.distances(points).detach().fill_diagonal_(0), expected["distances"])
        assert_meets(gradient(total, z), expected["grad_projections"])


def test_golden_hypsimgcd_loss():
    for given, inputs, expected in cases("hypsimgcd_loss"):
        params = simgcd_params(given) | ball_params(given)
        method = bare_method("hyp-simgcd", angle_temperature_scale=given["angle_temperature_scale"], **params)
        layer, features = method.classifier, leaf(inputs[given["features"]])
        layer.weight.data = torch.tensor(inputs[given["weight"]])
        layer.bias.data = torch.tensor(inputs["classifier_bias"])
        terms, total = loss_of(method, inputs, given["epoch"], features)
        check_terms(terms, total, expected)
        assert_meets(layer(features), expected["logits"])
        assert_meets(gradient(total, features), expected["grad_features"])
        assert_meets(gradient(total, layer.weight), expected["grad_classifier_weight"])
        assert_meets(gradient(total, layer.bias), expected["grad_classifier_bias"])


def test_golden_hypselex_loss():
    for given, inputs, expected in cases("hypselex_loss"):
        z, pseudo_labels = leaf(inputs["projections"]), torch.tensor(inputs["pseudo_labels"])
        method = bare_method(
            "hyp-selex",
            known=given["num_old_classes"],
            classes=given["num_old_classes"] + given["num_new_classes"],
            output_width=z.shape[1],
            smoothing=float(given["smoothing"]),
            temperature=given["unsupervised_temperature"],
            **ball_params(given),
        )
        method.head.projector, method.head.directions = nn.Identity(), Gives(z)
        method.active_levels = lambda epoch, levels=pseudo_labels: len(levels)  # as in the uncorrected SelEx
        radii = [hierarchy.radii(torch.tensor(centres)) for centres in inputs["prototypes"].values()]
        method.pseudo_labels = pseudo_labels
        method.radii = torch.stack([each[labels] for each, labels in zip(radii, pseudo_labels, strict=True)])
        terms, total = loss_of(method, inputs, given["epoch"], torch.tensor(inputs[given["backbone"]]))
        for geometry in ("euclidean", "hyperbolic"):
            levels = (terms[f"supcon_level_{i}_{geometry}"] / 2 ** (i + 1) for i in range(len(radii)))
            assert_meets(terms[f"supcon_{geometry}"] + sum(levels), expected[f"supervised_{geometry}"])
            assert_meets(terms[f"unsupervised_{geometry}"], expected[f"unsupervised_{geometry}"])
        assert_meets(total, expected["total"])
        assert_meets(gradient(total, z), expected["grad_projections"])


def test_golden_debgcd_loss():
    same = "detector_temperature detector_entropy_weight debiased_temperature detector_weight debiased_weight"
    for given, inputs, expected in cases("debgcd_loss"):
        method = bare_method(
            "debgcd",
            known=given["num_old_classes"],
            pseudo_label_share=given["pseudo_share"],
            confidence_threshold=given["threshold"],
            **{name: given[name] for name in same.split()},
            **simgcd_params(given),
        )
        features, z = leaf(inputs["features"]), leaf(inputs["projections"])
        method.projector = Gives(z)
        method.prototypes.weight.data = torch.tensor(inputs["prototypes"])
        method.debiased.weight.data = torch.tensor(inputs["debiased_prototypes"])
        method.detector[-1].weight.data = torch.tensor(inputs["detector"]["prototypes"])
        load_layers(method.detector, inputs["detector"])
        heads = {"logits": method.prototypes, "detector_logits": method.detector}
        outputs = {
            name: outputs_of(head) for name, head in (heads | {"debiased_logits": method.debiased}).items()
        }

        terms, total = loss_of(method, inputs, given["epoch"], features)
        entropy = given["detector_entropy_weight"] * terms["detector_entropy"]
        terms["detector_unlabelled"] = terms.pop("detector_consistency") + entropy
        check_terms(terms, total, expected)
        for name, (output,) in outputs.items():
            assert_meets(output, expected[name])
            assert_meets(gradient(total, output), expected[f"grad_{name}"])
        assert_meets(gradient(total, z), expected["grad_projections"])
        assert_meets(gradient(total, features), expected["grad_features"])


def test_golden_protogcd_loss():
    for given, inputs, expected in cases("protogcd_loss"):
        constant = {f"teacher_temperature_{end}": given["teacher_temperature"] for end in ("start", "end")}
        method = bare_method(
            "protogcd",
            hard_share_ramp=given["ramp_epochs"] / given["epochs"],
            **{name: given[name] for name in ("separation_weight", "hard_share_start", "hard_share_end")},
            **simgcd_params(given | constant | {"teacher_warmup_epochs": 0}),
        )
        features, z = leaf(inputs["features"]), leaf(inputs["projections"])
        method.projector, method.prototypes.weight.data = Gives(z), torch.tensor(inputs["prototypes"])
        outputs = outputs_of(method.prototypes)
        terms, total = loss_of(method, inputs, given["epoch"], features)
        check_terms(terms, total, expected)
        assert method.hard_share(given["epoch"]) == pytest.approx(expected["hard_share"])
        assert_meets(method.targets(outputs[0], given["epoch"]).flatten(0, 1), expected["targets"])
        sources = {"projections": z, "logits": outputs[0], "features": features}
        for name, source in (sources | {"prototypes": method.prototypes.weight}).items():
            assert_meets(gradient(total, source), expected[f"grad_{name}"])


def test_golden_bia_loss():
    for given, inputs, expected in cases("bia_loss"):
        addon = BIA(BIA.Params(name="bia", weight=given["weight"], rows=given["rows"]), None)
        features = leaf(inputs["features"])
        terms, total = summed(addon.loss(Encoded(features, None, None, None, {}), {}, batch_of(inputs)))
        check_terms(terms, total, expected)
        assert_meets(gradient(terms["isotropy"], features), expected["grad_isotropy"])
        assert_meets(gradient(total, features), expected["grad_features"])


def eagc_of(given, inputs):
    width = len(inputs["features"][0])
    anchors = Encoded(torch.tensor(inputs["reference_features"]), None, None, None, {})
    reference = ReferenceModel(Gives(anchors), width, 4)
    reference.store_correlations(torch.tensor(inputs["labelled_reference_features"]))
    names = ("aperture", "anchor_weight", "energy_momentum", "projection_weight")
    params = EAGC.Params(name="eagc", **{name: given[name] for name in names})
    addon = EAGC(params, Setup(None, width, 16, 4, 4, 8, 200, 1, None, {"reference": lambda: reference}))
    load_layers(addon.neck, {"weight_0": inputs["neck_weight"], "bias_0": inputs["neck_bias"]})
    return addon


def test_golden_eagc_loss():
    for given, inputs, expected in cases("eagc_loss"):
        addon, method = eagc_of(given, inputs), bare_method("simgcd", **simgcd_params(given))
        load_layers(method.projector, inputs["projector"])
        method.prototypes.weight.data = torch.tensor(inputs["prototypes"])
        assert_meets(addon.conceptor, expected["conceptor"])
        assert_meets(addon.mean_energy, expected["mean_energy_before"])

        features, batch = leaf(inputs["features"]), batch_of(inputs, given["epoch"])
        model = Model(nn.Module(), method, "float32", {"eagc": addon})
        trainer = Trainer(model, None, batch.labels, TrainingSpec(), seed=0)
        terms = trainer._loss_terms(Encoded(features, None, None, None, {}), batch)
        summed(terms)[1].backward()
        del terms["eagc/anchor"]
        check_terms(*summed(terms), expected)
        assert_meets(addon.energy(features), expected["energies"])
        assert_meets(addon.mean_energy, expected["mean_energy_after"])
        assert_meets(features.grad, expected["grad_features"])
        assert_meets(addon.neck[0].weight.grad, expected["grad_neck_weight"])
