"""What a class-count estimator is given and gives."""

from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np
from pydantic import Field
from torch import Tensor

from gcdbench.components.readers import EmbeddingParams, Reader
from gcdbench.core.registry import ComponentSpec


class EstimatorParams(EmbeddingParams):
    max_classes: int = Field(1000, ge=1, description="the largest count to consider")


class Estimator(Reader, ABC):
    kind = "estimator"
    Params: ClassVar[type[ComponentSpec]] = EstimatorParams
    least_params = EstimatorParams

    @abstractmethod
    def scores(
        self, rows: Tensor, labels: Tensor, fewest: int, most: int, random: np.random.Generator
    ) -> dict[int, float]:
        """The counts that it tried, each with its score. The smallest of the best is the estimate.

        `fewest` is the number of known classes, and `labels` is -1 for an unlabelled image.
        """
