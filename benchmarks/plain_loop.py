"""SimGCD as the papers run it, through the whole network, with no graph in the frozen blocks."""

import math
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torchvision import transforms

SUPERVISED, STUDENT, TEACHER = 0.35, 0.1, 0.07


class PlainLoop(nn.Module):
    def __init__(self, vit: nn.Module, trained_blocks: int, classes: int, size: int) -> None:
        super().__init__()
        self.vit = vit.requires_grad_(False)
        vit.blocks[-trained_blocks:].requires_grad_(True)
        width = vit.embed_dim
        self.projector = nn.Sequential(
            nn.Linear(width, 2048), nn.GELU(), nn.Linear(2048, 2048), nn.GELU(), nn.Linear(2048, 256)
        )
        self.prototypes = nn.Linear(width, classes, bias=False)
        weights = [
            w for part in (vit, self.projector, self.prototypes) for w in part.parameters() if w.requires_grad
        ]
        self.optimiser = torch.optim.SGD(weights, lr=0.01, momentum=0.9, weight_decay=5e-5)
        self.view = transforms.Compose(
            [
                transforms.Resize(size * 8 // 7, transforms.InterpolationMode.BICUBIC),
                transforms.RandomCrop(size),
                transforms.RandomHorizontalFlip(),
                transforms.ToTensor(),
                transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
            ]
        )

    def read(self, files: Sequence[Path]) -> Tensor:
        images = [Image.open(file).convert("RGB") for file in files]
        return torch.stack([self.view(image) for _ in range(2) for image in images])

    def step(self, pixels: Tensor, labels: Tensor, *, bf16: bool) -> None:
        with torch.autocast(pixels.device.type, torch.bfloat16, enabled=bf16):
            features = self.vit(pixels)
            logits = F.normalize(features) @ F.normalize(self.prototypes.weight).T
            z = self.projector(features)
        self.optimiser.zero_grad()
        loss(z.float(), logits.float(), labels.repeat(2)).backward()
        self.optimiser.step()


def loss(z: Tensor, logits: Tensor, labels: Tensor) -> Tensor:
    z, labelled, student = F.normalize(z), labels >= 0, logits / STUDENT
    teacher = (logits.detach() / TEACHER).softmax(dim=1).roll(len(z) // 2, dims=0)
    mean = student.softmax(dim=1).mean(dim=0)
    unsupervised = (
        _contrastive(z, torch.arange(len(z) // 2, device=z.device).repeat(2), 1.0)
        + F.cross_entropy(student, teacher)
        + math.log(len(mean))
        + (mean * mean.log()).sum()
    )
    supervised = _contrastive(z[labelled], labels[labelled], 0.07) + F.cross_entropy(
        student[labelled], labels[labelled]
    )
    return (1 - SUPERVISED) * unsupervised + SUPERVISED * supervised


def _contrastive(z: Tensor, groups: Tensor, temperature: float) -> Tensor:
    itself = torch.eye(len(z), dtype=torch.bool, device=z.device)
    log_p = (z @ z.T / temperature).masked_fill(itself, -1e9).log_softmax(dim=1)
    positives = (groups[:, None] == groups) & ~itself
    return -((log_p * positives).sum(dim=1) / positives.sum(dim=1)).mean()
