"""The base class of the built-in backbones: a timm model, with weights from the hub or from a file."""

from abc import ABC
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from gcdbench.components.backbones.base import Backbone, BackboneParams
from gcdbench.components.backbones.checkpoints import (
    describe_mismatch,
    find_backbone,
    fit_positions,
    to_timm_names,
)
from gcdbench.components.backbones.finished_run import RunWeights, weights_at
from gcdbench.components.backbones.weights import HubWeights, LocalWeights, read_tensors
from gcdbench.core.errors import InputError
from gcdbench.core.settings import Location, NotInKey

if TYPE_CHECKING:
    from timm.models.vision_transformer import VisionTransformer

PAPERS_SIZE = 224


class PretrainedParams(BackboneParams):
    weights: Annotated[Location | None, NotInKey()] = Field(
        None,
        description="A .safetensors, .pth or .pt file, a folder with model.safetensors or "
        "pytorch_model.bin, or a finished run's folder DIR/runs/HASH. By default the published weights are "
        "downloaded.",
    )
    weights_prefix: str | None = Field(
        None,
        description="Which network to take from a checkpoint that holds several, such as `student`. By "
        "default the only one, or the teacher.",
    )
    antialias: bool = Field(True, description="Whether to smooth the position embeddings when they shrink.")


class Pretrained(Backbone, ABC):
    """A backbone that timm builds under `timm_name`, with the `published` weights or the user's."""

    Params: ClassVar[type[BackboneParams]] = PretrainedParams
    timm_name: str
    published: HubWeights

    params: PretrainedParams

    @property
    def weights(self) -> HubWeights | LocalWeights | RunWeights:
        return weights_at(self.params.weights, self.published)

    def fingerprint(self) -> str:
        return self.weights.fingerprint()

    @property
    def is_identified(self) -> bool:
        return self.weights.is_identified

    def prepare(self, *, download: bool) -> None:
        if isinstance(self.weights, HubWeights) and self.weights.sha256:
            if download:
                self.weights.path()  # a pinned file is known to fit, so timm need not be imported
        elif download or self.weights.on_disk():
            self.load()

    def files(self) -> list[Path]:
        weights = self.weights
        of_a_run = [weights.file] if isinstance(weights, RunWeights) else []
        return [path, *of_a_run] if (path := weights.on_disk()) else []

    def load(self) -> "VisionTransformer":
        model = self.unloaded()
        model.load_state_dict(self.state_for(model), assign=True)
        return model.eval()

    def state_for(self, model: Any) -> dict[str, Tensor]:
        """Reads the weights under the model's names, and refuses them unless all of them fit."""
        return self._state(self.weights, self.params.weights_prefix, model)

    def _state(
        self, weights: HubWeights | LocalWeights | RunWeights, prefix: str | None, model: Any
    ) -> dict[str, Tensor]:
        if isinstance(weights, RunWeights):
            weights.require_backbone(self.params)
            return weights.trained(self._state(weights.start, weights.backbone.get("weights_prefix"), model))
        found = find_backbone(read_tensors(weights.path()), prefix)
        stored = to_timm_names({name: tensor.detach().float() for name, tensor in found.items()})
        state = fit_positions(stored, model, antialias=self.params.antialias)
        if mismatch := describe_mismatch(state, model.state_dict()):
            raise InputError(
                f"backbone.weights: {weights} does not fit '{self.params.name}' ({self.timm_name}). It "
                "has another architecture, or other names than those of timm, transformers and Meta's code. "
                f"Choose the backbone that it was trained as, or rename its tensors.\n{mismatch}"
            )
        return {name: value.clone(memory_format=torch.contiguous_format) for name, value in state.items()}

    def unloaded(self) -> Any:
        """Builds the model without its weights."""
        return skeleton(self.timm_name, self.params.image_size)


def skeleton(timm_name: str, image_size: int | None, device: str = "meta") -> Any:
    """Builds a timm model. On the meta device its weights take no memory or time."""
    import timm  # this takes seconds, so it is not done when a config is validated

    with torch.device(device), torch.random.fork_rng(devices=[]):
        return timm.create_model(timm_name, img_size=image_size, num_classes=0)
