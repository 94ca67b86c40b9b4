"""Against the outputs of the authors' own code, through the code that training uses."""

import numpy as np
import pytest
import torch

from gcdbench.components.clustering import refine, seed_centres
from gcdbench.engine.scoring import accuracy
from gcdbench.methods.base import Batch, Setup
from gcdbench.methods.simgcd import SimGCD
from support import golden, tiny_encoder


def assert_meets(got, expected):
    torch.testing.assert_close(torch.as_tensor(got), torch.tensor(expected), atol=1e-5, rtol=1e-4)


class Gives(torch.nn.Module):
    def __init__(self, output):
        super().__init__()
        self.output = output

    def forward(self, features):
        return self.output


def test_golden_simgcd_loss():
    file = golden("simgcd_loss")
    given, inputs = file["params"], file["inputs"]
    params = SimGCD.Params(
        name="simgcd",
        supervised_weight=given["sup_weight"],
        entropy_weight=given["memax_weight"],
        nce_temperature=given["infonce_temperature"],
        supcon_temperature=given["supcon_temperature"],
        student_temperature=given["student_temperature"],
        teacher_temperature_start=given["teacher_temperature_start"],
        teacher_temperature_end=given["teacher_temperature_end"],
        teacher_warmup=given["teacher_warmup_epochs"] / given["epochs"],
    )
    encoder = tiny_encoder()
    method = SimGCD(params, Setup(encoder, 4, 5, 10, given["epochs"]))
    labels = torch.tensor(inputs["labels"]).repeat(2)
    for case, expected in file["expected"].items():
        epoch = given["cases"][case]["epoch"]
        z, logits = (torch.tensor(inputs[name], requires_grad=True) for name in ("projections", "logits"))
        method.projector, method.prototypes = Gives(z), Gives(logits)
        terms = method.loss(encoder.tail(torch.zeros(1, 17, 16)), Batch(None, None, labels, epoch))
        total = sum(term.weight * term.value for term in terms.values())
        total.backward()

        assert method.teacher_temperature(epoch) == pytest.approx(expected["teacher_temperature"])
        theirs = {"nce": "infonce", "entropy": "memax", "classification": "supervised_ce"}
        for name, term in terms.items():
            assert_meets(term.value, expected[theirs.get(name, name)])
        assert_meets(total, expected["total"])
        assert_meets(z.grad, expected["grad_projections"])
        assert_meets(logits.grad, expected["grad_logits"])


def test_golden_accuracy():
    file = golden("accuracy")
    for case, given in file["inputs"].items():
        scores = accuracy(
            np.array(given["y_true"]), np.array(given["y_pred"]), np.array(given["is_old"], bool)
        )
        expected = file["expected"][case]["v2"]
        assert [scores.all / 100, scores.known / 100, scores.novel / 100] == pytest.approx(
            [expected["all"], expected["old"], expected["new"]], abs=1e-9
        ), case


def test_golden_ss_kmeans():
    file = golden("ss_kmeans")
    given, inputs = file["params"], file["inputs"]
    points = torch.tensor(inputs["labelled_features"] + inputs["unlabelled_features"])
    classes, targets = torch.tensor(inputs["labelled_targets"]).unique(return_inverse=True)
    labels = torch.cat([targets, torch.full((len(points) - len(targets),), -1)])
    start = seed_centres(points, labels, given["k"], np.random.default_rng(0))
    start[len(classes) :] = torch.tensor(inputs["initial_new_centres"])
    for case, expected in file["expected"].items():
        result = refine(points, labels, start, given["cases"][case]["max_iterations"], given["tolerance"])
        assert result.assignments.tolist() == expected["labels"]
        assert_meets(result.centres, expected["centres"])
        assert_meets(result.inertia, expected["inertia"])
