"""What the training loop gives to methods and add-ons, and the hooks that both have.

Shapes are written with B images in a batch, V views of each, N images in all and D feature channels.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from gcdbench.components.network.encoder import Encoder
from gcdbench.components.network.inputs import Inputs
from gcdbench.components.upstream import Upstream
from gcdbench.core.errors import TrainingError
from gcdbench.core.papers import Paper
from gcdbench.core.registry import Component, ComponentSpec, Read

Outputs = dict[str, Tensor]
_T = TypeVar("_T")


class ContinualStage(NamedTuple):
    """Where a model stands in a continual run. Components read this through `Setup`."""

    number: int
    num_earlier: int
    previous: Callable[[Inputs], Outputs] | None = None


@dataclass(frozen=True)
class Setup:
    """What a method or an add-on is told when it is built.

    Attributes:
        encoder: The network that will train. You may wrap or freeze `encoder.tail.blocks` and their modules.
            Do not keep the encoder itself as an attribute; keep `encoder.gradient_free_copy()` for a teacher.
        width: The size D of the features.
        image_size: The side of a view, in pixels.
        patch_size: The side of a patch, in pixels.
        num_known: The number of known classes. Their labels run from 0 to `num_known` - 1.
        epochs: The number of training epochs.
        steps: The number of steps in an epoch.
        num_images: The number N of training images. A buffer with a row for each, indexed by `Batch.images`,
            is saved, resumed and loaded with the weights.
    """

    encoder: Encoder
    width: int
    image_size: int
    patch_size: int
    num_known: int
    _num_classes: int | None
    epochs: int
    steps: int
    _known_names: Sequence[str] | None = None
    _upstream: Mapping[str, Callable[[], nn.Module]] = field(default_factory=dict)
    num_images: int = field(default=0, kw_only=True)
    _num_groups: int | None = field(default=None, kw_only=True)
    _stage: ContinualStage = field(default=ContinualStage(0, 0), kw_only=True)

    @property
    def num_classes(self) -> int:
        """The number of known and novel classes together: the true count, the user's or an estimate."""
        if self._num_classes is None:
            raise TrainingError(
                "The class count is withheld from this run. To read it, the method must leave "
                "`uses_class_count` true."
            )
        return self._num_classes

    @property
    def known_names(self) -> Sequence[str]:
        """The name of each known class, in the order of their labels."""
        if self._known_names is None:
            raise TrainingError(
                "To read `setup.known_names`, set `uses_class_names = True` in your class. The names then "
                "enter the run's hash, so that renaming a class repeats the run."
            )
        return self._known_names

    @property
    def num_groups(self) -> int:
        """The number of groups of images, such as domains. `Batch.groups` counts them from 0."""
        return _declared(self._num_groups)

    @property
    def stage(self) -> int:
        """The stage of a continual run, from 0. It is 0 in a static run."""
        return self._stage.number

    @property
    def num_earlier(self) -> int:
        """The number of classes before this stage, which come first among `num_classes`. In stage 0, none."""
        return self._stage.num_earlier

    def previous(self, inputs: Inputs) -> Outputs:
        """Runs the model that the previous stage left, without gradient. You may keep this function.

        Args:
            inputs: A batch's `inputs`. Their pass through the frozen blocks serves both models.

        Returns:
            What that model's `predict` gives, such as `features` of shape `(rows, D)`.
        """
        if self._stage.previous is None:
            raise TrainingError("`setup.previous` can be called only in training, and only after stage 0.")
        return self._stage.previous(inputs)

    def upstream(self, kind: str) -> nn.Module:
        """Builds a frozen copy of an upstream model.

        Keep it as an attribute if you need it later. Its weights are then stored with the run's, and are
        restored when a finished run is loaded without the cache.

        Args:
            kind: The `kind` of a stage that the component lists in `upstream`.

        Returns:
            The trained model, on the run's device.
        """
        if kind not in self._upstream:
            raise TrainingError(
                f"The run has no upstream stage '{kind}'. List it in your class's `upstream`."
            )
        return self._upstream[kind]().requires_grad_(False)


@dataclass(frozen=True)
class Batch:
    """One training batch. Its V·B rows hold the first view of every image, then the second, and so on.

    Attributes:
        inputs: What the encoder was given.
        images: The number of each row's image, `(V·B,)`. It says nothing about the image's class.
        labels: Each row's class, or -1 if the image is unlabelled, `(V·B,)`.
        epoch: The epoch's index, from 0.
        step: The step's index within the epoch, from 0.
    """

    inputs: Inputs
    images: Tensor
    labels: Tensor
    epoch: int
    step: int
    _groups_by_image: Tensor | None = None

    @property
    def groups(self) -> Tensor:
        """The group of each row's image, `(V·B,)`, for a component that sets `uses_groups`."""
        return _declared(self._groups_by_image)[self.images]


@dataclass(frozen=True)
class Epoch:
    """What `before_epoch` can read about the whole training set.

    Attributes:
        index: The epoch's index, from 0.
        labels: Every image's class, or -1 if it is unlabelled, `(N,)`. It is indexed by `Batch.images`.
        random: A generator that belongs to this component and this epoch.
        embed_centre_crops: Returns the method's outputs for every image, `(N, ...)`, without gradient.
        embed_views: Takes a number n, and embeds n fresh augmented views of every image. Returns outputs of
            shape `(n·N, ...)`, with all first views first.
    """

    index: int
    labels: Tensor
    random: np.random.Generator
    embed_centre_crops: Callable[[], Outputs]
    embed_views: Callable[[int], Outputs]
    _groups: Tensor | None = None

    @property
    def groups(self) -> Tensor:
        """Every image's group, `(N,)`, for a component that sets `uses_groups`."""
        return _declared(self._groups)


def _declared(groups: _T | None) -> _T:
    if groups is None:
        raise TrainingError(
            "To read the images' groups, set `uses_groups = True` in your class. They then enter the run's "
            "hash."
        )
    return groups


class Term(NamedTuple):
    """One term of the loss. The loss is the weighted sum of all terms.

    Give the value 0 while a term is not active yet. A run warns of a term that was never active.

    Attributes:
        weight: The factor on the term.
        value: A scalar tensor. The history holds its mean over each epoch, without the weight.
    """

    weight: float
    value: Tensor


class Learner(Component, nn.Module):
    """The part that methods and add-ons have in common. Keep all state in parameters and buffers.

    Args:
        params: The validated `Params`.
        setup: The encoder, and the sizes of the problem.

    Attributes:
        reads: What it needs from the network beyond the class token: `patch_outputs` and `attention` fill
            those fields of `Encoded`, and `pixels` needs live views. Nothing else is computed.
        uses_class_names: Whether it reads `setup.known_names`. The names then enter the run's hash.
        uses_groups: Whether it reads the images' groups, such as their domains, from `batch.groups`,
            `epoch.groups` or `setup.num_groups`. A dataset without groups is then refused.
        allows_replay: Whether a GPU may replay its training step as a CUDA graph, which runs no Python. The
            step must then draw no random numbers, ignore `batch.step`, read no value back from the device and
            change its buffers only in place. A subclass does not inherit the promise.
    """

    reads: ClassVar[frozenset[Read]] = frozenset({"class_token"})
    uses_class_names: ClassVar[bool] = False
    uses_groups: ClassVar[bool] = False
    allows_replay: ClassVar[bool] = False

    def __init__(self, params: ComponentSpec, setup: Setup) -> None:
        super().__init__()
        self.params = params

    @classmethod
    def defaults(cls, dataset: str, backbone: str, method: str) -> Mapping[str, Any]:
        """Gives defaults for its own `Params` that depend on the rest of the run.

        Args:
            dataset: The benchmark's name, such as `cub`.
            backbone: The backbone's name, such as `dinov2-vitb14`.
            method: The name of the run's method.

        Returns:
            Values by parameter. They override a method's `recipe`, and the config overrides them.
        """
        return {}

    @classmethod
    def paper(cls, dataset: str, backbone: str, method: str) -> Paper:
        """Says what its authors have published for a run. By default, its defaults are their settings.

        Args:
            dataset: The benchmark's name, such as `cub`.
            backbone: The backbone's standard name, such as `dinov2-vitb14`.
            method: The name of the run's method.

        Returns:
            The published settings that are not defaults, and those that are unknown.
        """
        return Paper()

    @classmethod
    def upstream(cls, params: Any, reads: frozenset[Read]) -> Sequence[Upstream]:
        """Declares the models that must be trained before the run.

        Args:
            params: The validated `Params`.
            reads: What the run's method and add-ons read from the network.

        Returns:
            The stages, in order. `setup.upstream` gives their trained models.
        """
        return []

    def own_optimisers(self) -> Mapping[str, torch.optim.Optimizer]:
        """Builds optimisers for weights that the model's optimiser should leave alone.

        They may hold the encoder's weights too. By default they step together with the model's optimiser.

        Returns:
            The optimisers by name. The name `model` is taken.
        """
        return {}

    def before_epoch(self, epoch: Epoch) -> None:
        """Rebuilds what is fixed during an epoch, such as pseudo-labels.

        Args:
            epoch: The labels of all images, and functions that embed them.
        """

    def start_stage(self, epoch: Epoch) -> None:
        """Prepares a stage after stage 0 of a continual run. It is called once, without gradient.

        Each stage builds the model anew, with `setup.num_classes` as the number of classes so far, and copies
        the previous stage's weights and buffers into it. Where one has grown by an entry for each new class,
        those last entries keep their fresh values, which this hook may replace. A buffer with a row for each
        image starts afresh.

        Args:
            epoch: The stage's first epoch, with functions that embed its images.
        """

    def end_stage(self, outputs: Mapping[str, Tensor], labels: Tensor) -> None:
        """Stores in buffers what later stages may know of this stage's images, such as class means.

        It is called without gradient, on the trained model of each stage that another follows.

        Args:
            outputs: The method's outputs for the centre crops of the stage's images, `(N, ...)`.
            labels: Their classes in stage 0, and -1 in any later stage, `(N,)`.
        """

    def after_step(self, encoder: Encoder) -> None:
        """Updates what follows the weights, such as a moving-average teacher.

        Args:
            encoder: The network, just after the optimisers' step.
        """
