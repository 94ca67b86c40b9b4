"""Helpers that feed the inputs of `tests/golden` to a method, and compare its outputs with the authors'."""

import torch

from gcdbench.components.network.tail import Encoded
from gcdbench.methods.base import Batch


def assert_meets(got, expected):
    torch.testing.assert_close(torch.as_tensor(got), torch.tensor(expected), atol=1e-5, rtol=1e-4)


class Gives(torch.nn.Module):
    def __init__(self, output):
        super().__init__()
        self.output = output

    def forward(self, features):
        return self.output


def leaf(values):
    return torch.tensor(values, requires_grad=True)


def loss_of(method, inputs, epoch=0, features=None):
    """The terms' values, and their weighted sum."""
    return summed(method.loss(Encoded(features, None, None, None, {}), batch_of(inputs, epoch)))


def batch_of(inputs, epoch=0):
    labels = torch.tensor(inputs["labels"])
    return Batch(None, torch.arange(len(labels)).repeat(2), labels.repeat(2), epoch, 0)


def summed(terms):
    total = sum(term.weight * term.value for term in terms.values())
    return {name: term.value for name, term in terms.items()}, total


def gradient(value, source):
    return torch.autograd.grad(value, source, retain_graph=True)[0]


def simgcd_params(given):
    return {
        "epochs": given["epochs"],
        "supervised_weight": given["sup_weight"],
        "entropy_weight": given["memax_weight"],
        "nce_temperature": given["infonce_temperature"],
        "supcon_temperature": given["supcon_temperature"],
        "student_temperature": given["student_temperature"],
        "teacher_temperature_start": given["teacher_temperature_start"],
        "teacher_temperature_end": given["teacher_temperature_end"],
        "teacher_warmup": given["teacher_warmup_epochs"] / given["epochs"],
    }
