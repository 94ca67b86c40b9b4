"""The base class of the estimators of the number of classes."""

from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np
from pydantic import Field
from torch import Tensor

from gcdbench.components.readers import EmbeddingParams, Reader
from gcdbench.core.registry import ComponentSpec


class EstimatorParams(EmbeddingParams):
    """The settings that every estimator has. An estimator's `Params` must extend this class."""

    max_classes: int = Field(1000, ge=1, description="Largest number of classes to consider.")


class Estimator(Reader, ABC):
    """The base class of estimators, which choose the number of classes under `num_classes: estimate`.

    A subclass defines `scores`. It never sees the class of an unlabelled image.
    """

    kind = "estimator"
    Params: ClassVar[type[ComponentSpec]] = EstimatorParams
    least_params = EstimatorParams

    @abstractmethod
    def scores(
        self, rows: Tensor, labels: Tensor, fewest: int, most: int, random: np.random.Generator
    ) -> dict[int, float]:
        """Score candidate numbers of classes. The smallest number with the highest score is the estimate.

        Args:
            rows: The model's output for all `N` training images, of shape `(N, D)`.
            labels: The class of each image, or -1 if it is unlabelled, of shape `(N,)`.
            fewest: The smallest number to consider, which is the number of known classes.
            most: The largest number to consider.
            random: A seeded generator. Take all random numbers from it, so that the result is repeatable.

        Returns:
            The score of each number that was tried. Not every number in the range has to be tried.
        """
