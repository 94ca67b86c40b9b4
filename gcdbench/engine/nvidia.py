"""Tries torch on this machine's NVIDIA GPUs.

That happens in a child process, which runs this file. A process keeps its CUDA context until it ends, and the
command's would take memory from the trials, or the whole of a card that admits only one process.
"""

import json
import os
import subprocess
import sys
from functools import cache
from typing import NamedTuple

import torch

_SECONDS_TO_ANSWER = 150
_BUSY = (2, 46)
"""CUDA's error codes for a card that is full, or that another process holds. Neither is a fault of torch."""


class Card(NamedTuple):
    """A GPU. Its memory is in bytes, and its bf16 counts only if it is native."""

    memory: int
    bf16: bool


class Probe(NamedTuple):
    """The cards that this process may use, or why torch cannot use them and how to fix that."""

    cards: tuple[Card, ...] = ()
    fault: str = ""


def probe() -> Probe:
    """Examines the GPUs, unless the driver lists none, or the user or SLURM has hidden them all."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return Probe() if visible in ("", "-1", "NoDevFiles") else _probe(visible)


@cache
def _probe(visible: str | None) -> Probe:
    """Starts the child process, once for each value of `CUDA_VISIBLE_DEVICES`."""
    try:
        if not (listed := _run("nvidia-smi", "--list-gpus").stdout).startswith("GPU "):
            return Probe()
    except (OSError, subprocess.TimeoutExpired):
        return Probe()
    try:
        child = _run(sys.executable, "-P", __file__)
    except subprocess.TimeoutExpired:
        return Probe(fault=f"CUDA did not start in {_SECONDS_TO_ANSWER} seconds. Check the GPUs' driver.")
    if child.returncode == 0:
        return Probe(tuple(Card(*card) for card in json.loads(child.stdout.splitlines()[-1])))
    return Probe(
        fault=f"torch {torch.__version__} cannot use the GPU.\n{listed.strip()}\n{child.stderr.strip()}\n"
        "Install a build that fits the card and its driver (https://pytorch.org/get-started/locally). For an "
        "older card or driver, that is usually:\n"
        "  pip install --force-reinstall torch torchvision --index-url https://download.pytorch.org/whl/cu126"
    )


def _run(*command: str) -> "subprocess.CompletedProcess[str]":
    return subprocess.run(command, capture_output=True, text=True, timeout=_SECONDS_TO_ANSWER)


def _try_cards() -> list[Card]:
    """Runs one operation on each model of card, since torch also lists those that it has no kernels for."""
    torch.cuda.init()
    cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    for index in {card.name: index for index, card in enumerate(cards)}.values():
        try:
            torch.ones(1, device=f"cuda:{index}").item()
        except RuntimeError as error:
            if not (isinstance(error, torch.OutOfMemoryError) or getattr(error, "error_code", 0) in _BUSY):
                raise
    return [Card(card.total_memory, card.major >= 8) for card in cards]  # Ampere was the first with bf16


if __name__ == "__main__":
    try:
        print(json.dumps(_try_cards()))
    except Exception as error:  # a build without CUDA raises an AssertionError
        sys.exit(str(error))
