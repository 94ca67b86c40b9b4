"""What an evaluator is given and gives."""

from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np
from torch import Tensor

from gcdbench.registry import Component, ComponentSpec


class Evaluator(Component, ABC):
    output: ClassVar[str] = "features"
    """The method's output that it reads."""

    def __init__(self, params: ComponentSpec) -> None:
        self.params = params

    @abstractmethod
    def assign(self, rows: Tensor, labels: Tensor, clusters: int, random: np.random.Generator) -> Tensor:
        """A cluster for every row, in the rows' order. `labels` is -1 for an unlabelled image."""
