"""Models that a component needs to have trained before its run starts."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from gcdbench.components.backbones.base import Backbone
from gcdbench.components.network.inputs import Inputs

Rows = NDArray[np.int64]
Step = Callable[..., Tensor]
_IMAGES_AT_ONCE = 64


@dataclass(frozen=True)
class UpstreamData:
    """The images that an upstream stage trains on, as the frozen blocks' output tokens.

    Attributes:
        count: The number of images. They are numbered from 0.
        centre_crops: Takes B image numbers, and returns `Inputs` with tokens of shape (B, T, D).
        augmented_views: Takes B image numbers, a NumPy generator and a number n of views. Returns n
            different stored views of each image, as (n·B, T, D), with all first views first.
        labels: Each image's class, or -1 if it is unlabelled. None unless the stage sets `uses_labels`.
        autocast: Returns a context in which the forward pass has the run's precision.
        replayed: Takes a function of tensors that makes one optimisation step and returns a tensor, and its
            optimiser. Returns an equal function for one epoch, which a GPU may replay as a CUDA graph. The
            step must keep the promises of a method's `allows_replay`.
    """

    count: int
    centre_crops: Callable[[Rows], Inputs]
    augmented_views: Callable[[Rows, np.random.Generator, int], Inputs]
    labels: Tensor | None = None
    autocast: Callable[[], AbstractContextManager[Any]] = nullcontext
    replayed: Callable[[Step, torch.optim.Optimizer], Step] = lambda step, optimiser: step

    def all_centre_crops(self) -> Iterator[Inputs]:
        """Reads the centre crop of every image, in order.

        Yields:
            The `Inputs` of a few images at a time.
        """
        for start in range(0, self.count, _IMAGES_AT_ONCE):
            yield self.centre_crops(np.arange(start, min(start + _IMAGES_AT_ONCE, self.count)))


class Upstream(ABC):
    """A model that is trained before a run, once for all the runs that need it.

    A method, an FFN or an add-on lists such stages in its `upstream` class method. The engine trains each
    one epoch by epoch, resumes it after an interruption and keeps its weights in the cache. Runs share the
    result whenever their images, their frozen blocks and the stage's `identity` agree.

    Attributes:
        kind: A lower-case word that names the stage in the cache, in messages and in `Setup.upstream`.
        uses_labels: Whether the stage gets the labels of the labelled images.
        epochs: How many times `train_epoch` is called.
        seed: Seeds torch for `build` and for each epoch. All of a row's seeds share the stage.
        follows_run_seed: Whether the engine replaces `seed` with the run's, so that each seed has its own.
        max_images: The stage sees at most this many images, chosen at random. None means all.
        views: How many augmented views of each image are stored for the stage.
        masks_from: The stage whose masks this one's inputs carry, if any.
        num_known: The number of known classes. The engine sets it before it calls any hook.
    """

    kind: ClassVar[str]
    uses_labels: ClassVar[bool] = False
    epochs: int
    seed: int = 0
    follows_run_seed: bool = False
    max_images: int | None = None
    views: int = 0
    masks_from: "MaskStage | None" = None
    num_known: int

    @abstractmethod
    def identity(self) -> Any:
        """Selects what enters the stage's hash.

        Returns:
            Every setting that the trained weights depend on, in a form that JSON can hold. Leave out the
            others, so that runs which differ only in those share the stage.
        """

    @abstractmethod
    def build(self, backbone: Backbone) -> nn.Module:
        """Builds the untrained model.

        Args:
            backbone: The run's backbone.

        Returns:
            The model, which the engine moves to the device.
        """

    @abstractmethod
    def optimiser(self, model: Any) -> torch.optim.Optimizer:
        """Builds the optimiser.

        Args:
            model: What `build` returned.

        Returns:
            The optimiser, whose state is saved in checkpoints.
        """

    @abstractmethod
    def train_epoch(
        self, model: Any, optimiser: torch.optim.Optimizer, data: UpstreamData, epoch: int
    ) -> float:
        """Trains for one epoch. To resume exactly, derive learning rates and random draws from `epoch`.

        Args:
            model: What `build` returned.
            optimiser: What `optimiser` returned.
            data: The images.
            epoch: The epoch's index, from 0.

        Returns:
            The epoch's mean loss.
        """

    def uses(self) -> Sequence[tuple[str, str]]:
        """Names the components whose code the stage runs, so that an edit to one repeats it.

        Returns:
            The kind and name of each. A plugin's own stage always depends on the plugin that declares it.
        """
        return ()

    def weights(self, model: Any) -> Mapping[str, Tensor]:
        """Selects what is stored.

        Args:
            model: What `build` returned.

        Returns:
            The part of its state dict that training changes. By default that is all of it.
        """
        return model.state_dict()

    def initialise(self, encoder: Any, weights: Mapping[str, Tensor]) -> None:  # noqa: B027
        """Sets starting weights of the run's encoder. It is called before any add-on wraps a module.

        Args:
            encoder: The `Encoder` that is about to train.
            weights: The stored result of `weights`.
        """

    def diagnostics(self, model: Any, data: UpstreamData) -> dict[str, float]:
        """Measures the trained model. It is called without gradient.

        Args:
            model: The trained model.
            data: The images.

        Returns:
            Numbers by name, which enter the record of every run that uses the stage.
        """
        return {}

    def warnings(self, diagnostics: Mapping[str, float]) -> dict[str, str]:
        """Says what is wrong with the trained model.

        Args:
            diagnostics: What `diagnostics` returned.

        Returns:
            Messages by a short name, which are stored on the runs' leaderboard rows.
        """
        return {}

    def __str__(self) -> str:
        return self.kind


class MaskStage(Upstream, ABC):
    """An upstream model that gives each patch `mask_count` masks. The engine stores them beside a bank.

    Its model has a method `masks`, from patch tokens (B, N, D) to masks (B, N, `mask_count`).
    """

    mask_count: int
