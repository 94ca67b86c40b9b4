"""Divides the cores, GPUs and memory of a machine or a cluster among trials."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from pydantic import BaseModel

from gcdbench.core.errors import InputError

WAIT_POLICY = "PASSIVE"
"""The default of `OMP_WAIT_POLICY`. Threads that spin while they wait make a run several times slower as soon
as another job takes one of their cores."""
_MOST_TRIALS_A_NODE = 8
USABLE_MEMORY = 0.85
"""The share of a node's memory that trials may fill. The command, Ray and the system need the rest."""
_LEAST_SHARE = 0.01


class Node(BaseModel, frozen=True):
    """One machine. Memory is in bytes."""

    name: str
    cpus: float
    gpus: float
    memory: int
    cpu_bf16: bool
    gpu_bf16: bool
    """Whether every one of its GPUs has bf16."""
    gpu_name: str = ""
    gpu_memory: int = 0
    """The memory of its smallest GPU, or 0 if that is unknown."""
    gpu_fault: str = ""
    """If it has a GPU that the installed torch cannot use, the reason and the fix."""
    ray_memory: int = 0
    """The memory that a cluster's Ray counts for it. It exceeds `memory` under a SLURM limit."""

    @property
    def reservable(self) -> int:
        """The memory that Ray divides among its trials."""
        return self.ray_memory or self.memory


class TrialSize(BaseModel, frozen=True):
    """What each trial reserves, and the number of threads that it computes with."""

    cpus: float
    gpus: float
    memory: int
    threads: int


def _threads_asked() -> int | None:
    """Reads `OMP_NUM_THREADS`, of which only the first number matters if it is a list."""
    if not (value := os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()):
        return None
    if not (value.isdecimal() and int(value)):
        raise InputError(f"OMP_NUM_THREADS: expected a number from 1, got {value!r}. Change it, or unset it.")
    return int(value)


def _times(whole: float, part: float) -> int:
    """Counts how often a part fits into a whole. Without the rounding, 0.3 would hold 0.1 only twice."""
    return int(round(whole / part, 6))


@dataclass(frozen=True)
class Resources:
    """The nodes that a grid runs on, and what the user asked for each trial."""

    nodes: Sequence[Node]
    cpus_asked: float | None = None
    gpus_asked: float | None = None
    threads_asked: int | None = field(default_factory=_threads_asked)

    def __post_init__(self) -> None:
        cpus, gpus = self.cpus_asked, self.gpus_asked
        if gpus is not None and not (gpus == 0 or _LEAST_SHARE <= gpus <= 1):
            raise InputError(
                f"--gpus-per-trial: {gpus:g} is not possible, as a trial uses one GPU at most. Give 1, a "
                "share such as 0.25, or 0."
            )
        if not (having_gpus := self._having(_LEAST_SHARE)):
            self.require_usable_gpus()
            raise InputError(
                f"--gpus-per-trial: no node has a CPU and {self.gpus:g} GPU. Give 0 to use CPUs alone."
                if self.gpus
                else "--address: no node of the cluster has a CPU for trials. Start its workers first."
            )
        if cpus is not None and not (cpus >= _LEAST_SHARE and self.fitting):
            most = max(node.cpus for node in having_gpus)
            raise InputError(
                f"--cpus-per-trial: {cpus:g} is not possible here. Give {_LEAST_SHARE} to {most:g}."
            )

    def require_usable_gpus(self) -> None:
        """Refuses a node whose GPU torch cannot use, unless the user asked for the CPU."""
        for node in self.nodes if self.gpus_asked != 0 else ():
            if node.gpu_fault:
                raise InputError(
                    f"On {node.name}, {node.gpu_fault}\nTo train on the CPU instead, give "
                    "--gpus-per-trial 0, or set CUDA_VISIBLE_DEVICES to an empty value."
                )

    @property
    def gpus(self) -> float:
        """Each trial's share of a GPU."""
        return (
            float(any(node.gpus and node.cpus for node in self.nodes))
            if self.gpus_asked is None
            else self.gpus_asked
        )

    @property
    def fitting(self) -> list[Node]:
        """The nodes that a trial may land on."""
        return self._having(self.cpus_asked or _LEAST_SHARE)

    @property
    def has_bf16(self) -> bool:
        return all(node.gpu_bf16 if self.gpus else node.cpu_bf16 for node in self.fitting)

    @property
    def device_name(self) -> str:
        if not self.gpus:
            return "CPU"
        names = " and ".join(dict.fromkeys(node.gpu_name or "GPU" for node in self.fitting))
        return names if self.gpus == 1 else f"{self.gpus:g} of {names}"

    @property
    def gpu_memory(self) -> int:
        """The bytes of GPU memory that a trial has on the smallest card, or 0 if none or unknown."""
        return int(self.gpus * min(node.gpu_memory for node in self.fitting))

    def trial_size(self, memory: int) -> TrialSize:
        """Sizes the trials of a grid whose largest run needs `memory` bytes.

        By default, as many trials as fit in memory share all the cores. The size never depends on how much
        work is left, because the number of threads changes the rounding of results.
        """
        # Ray counts only what trials reserve, so that includes their part of the memory that must stay free.
        margin = max(node.reservable / node.memory for node in self.fitting) / USABLE_MEMORY
        memory = max(1, min(int(margin * memory), *(node.reservable for node in self.fitting)))
        cpus = self.cpus_asked or min(self._default_cpus(node, memory) for node in self.fitting)
        threads = max(1, int(min(cpus, self.threads_asked or cpus)))
        return TrialSize(cpus=cpus, gpus=self.gpus, memory=memory, threads=threads)

    def trials_at_once(self, size: TrialSize) -> int:
        return sum(self._places(node, size) for node in self.fitting)

    def warnings(self, size: TrialSize) -> list[str]:
        """Says where trials of this size leave GPUs idle on Ray, and what would fill them."""
        found = []
        for node in self._having(_LEAST_SHARE) if self.gpus else ():
            cards, places = int(node.gpus), self._places(node, size)
            # Ray fills one card with shares before it takes the next.
            if not (idle := cards - math.ceil(places / _times(1, self.gpus))):
                continue
            if (held := node.reservable // size.memory) == places:
                cause = f"its main memory holds only {held} at once. Give the job more memory"
            else:
                cores = node.cpus / self._device_places(node)
                setting = " (OMP_NUM_THREADS)" if self.threads_asked and not self.cpus_asked else ""
                cause = (
                    f"each takes {size.cpus:g} of its {node.cpus:g} cores{setting}. Give --cpus-per-trial "
                    f"{int(cores) or int(100 * cores) / 100:g}"
                )
            found.append(f"Trials on Ray leave {idle} of the {cards} GPUs on {node.name} idle, as {cause}.")
        return found

    def _places(self, node: Node, size: TrialSize) -> int:
        places = min(_times(node.cpus, size.cpus), node.reservable // size.memory)
        return min(places, self._device_places(node)) if self.gpus else places

    def _device_places(self, node: Node) -> int:
        """A share lies on one card, so what is left over on several cards makes no further place."""
        return int(node.gpus) * _times(1, self.gpus)

    def _default_cpus(self, node: Node, memory: int) -> float:
        if self.threads_asked:
            return min(self.threads_asked, node.cpus)
        by_device = self._device_places(node) if self.gpus else _MOST_TRIALS_A_NODE
        return max(min(1, node.cpus), node.cpus // min(by_device, node.reservable // memory))

    def _having(self, cpus: float) -> list[Node]:
        return [node for node in self.nodes if node.cpus >= cpus and node.gpus >= self.gpus]
