"""Finds NVIDIA GPUs without torch, to notice one that the installed torch cannot use."""

import os
import re
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import torch

_SECONDS_TO_ANSWER = 30
_OLDEST_DRIVER = 525
"""The oldest driver for CUDA 12. Torch has had no build for CUDA 11 since before 2.9."""
_NEEDS_CUDA_12_8 = (10, 0)
"""The first compute capability that the builds for CUDA 12.6 have no kernels for."""


class Card(NamedTuple):
    name: str
    driver: str
    memory: int
    """In bytes, or 0 if unknown."""
    capability: tuple[int, ...]
    """Its compute capability, such as `(7, 0)` for a V100. It is empty if the driver is too old to say."""


def cards() -> list[Card]:
    """Returns the GPUs that `nvidia-smi` lists, or none if the user or SLURM has hidden them all."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles"):
        return []
    for fields in ("name,driver_version,memory.total,compute_cap", "name,driver_version,memory.total"):
        command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader,nounits"]
        with suppress(OSError, subprocess.SubprocessError):
            lines = subprocess.check_output(command, stderr=subprocess.DEVNULL, timeout=_SECONDS_TO_ANSWER)
            return [_card(*line.split(", ")) for line in lines.decode().splitlines() if ", " in line]
    return []


def fault(found: Sequence[Card], seen_by_torch: Sequence[str]) -> str:
    """Returns why torch cannot use a GPU and how to fix that, or an empty string if all is well.

    Args:
        found: The result of `cards`.
        seen_by_torch: The names of the GPUs that torch lists. It may list one that it has no kernels for.
    """
    if seen_by_torch:
        found = [card for card in found if card.name in seen_by_torch and not _has_kernels(card)]
    if not found:
        return ""
    card, build = found[0], f"CUDA {torch.version.cuda}" if torch.version.cuda else "the CPU only"
    index = "cu128" if card.capability >= _NEEDS_CUDA_12_8 else "cu126"
    too_old = int(card.driver.partition(".")[0]) < _OLDEST_DRIVER
    return (
        f"torch {torch.__version__}, built for {build}, "
        f"{'has no kernels for' if seen_by_torch else 'cannot use'} the {card.name} (driver {card.driver}). "
        f"{f'Update the driver to {_OLDEST_DRIVER} or later, and install' if too_old else 'Install'} "
        "a build that fits it:\n"
        f"  pip install --force-reinstall torch torchvision --index-url https://download.pytorch.org/whl/{index}"
    )


def _card(name: str, driver: str, mebibytes: str, capability: str = "") -> Card:
    memory = 2**20 * int(mebibytes) if mebibytes.isdecimal() else 0
    return Card(name, driver, memory, tuple(map(int, re.findall(r"\d+", capability))))


def _has_kernels(card: Card) -> bool:
    """A binary kernel runs on later cards of its own generation, and PTX code on any later card."""
    builds = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    return not (builds and card.capability) or any(
        (int(major), int(minor)) <= card.capability
        and (form == "compute" or int(major) == card.capability[0])
        for form, major, minor in builds
    )
