"""What a trial takes of a machine or a cluster."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import BaseModel

from gcdbench.core.errors import InputError

_MOST_TRIALS_A_NODE = 8
_USABLE_MEMORY = 0.85
_LEAST_SHARE = 0.01


class Node(BaseModel, frozen=True):
    name: str
    cpus: float
    gpus: float
    memory: int
    cpu_bf16: bool
    gpu_bf16: bool


class TrialSize(BaseModel, frozen=True):
    cpus: float
    gpus: float
    memory: int

    @property
    def threads(self) -> int:
        return max(1, int(self.cpus))


@dataclass(frozen=True)
class Resources:
    """Some nodes, and what the user asked for each trial."""

    nodes: Sequence[Node]
    cpus_asked: float | None = None
    gpus_asked: float | None = None

    def __post_init__(self) -> None:
        cpus, gpus = self.cpus_asked, self.gpus_asked
        if gpus is not None and not (gpus == 0 or _LEAST_SHARE <= gpus <= 1):
            raise InputError(
                f"--gpus-per-trial: {gpus:g} is not possible, as a trial uses one GPU at most. Give 1, a "
                "share such as 0.25, or 0."
            )
        if not (having_gpus := self._having(_LEAST_SHARE)):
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

    @property
    def gpus(self) -> float:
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

    def trial_size(self, memory: int) -> TrialSize:
        """By default as many trials as the memory holds share all the cores.

        That never depends on the work left, since the number of threads changes rounding.
        """
        memory = min(memory, int(_USABLE_MEMORY * min(node.memory for node in self.fitting)))
        cpus = self.cpus_asked or min(self._default_cpus(node, memory) for node in self.fitting)
        return TrialSize(cpus=cpus, gpus=self.gpus, memory=memory)

    def _default_cpus(self, node: Node, memory: int) -> float:
        by_device = math.floor(node.gpus / self.gpus) if self.gpus else _MOST_TRIALS_A_NODE
        trials = max(1, min(by_device, int(_USABLE_MEMORY * node.memory / max(1, memory))))
        return max(min(1, node.cpus), node.cpus // trials)

    def _having(self, cpus: float) -> list[Node]:
        return [node for node in self.nodes if node.cpus >= cpus and node.gpus >= self.gpus]
