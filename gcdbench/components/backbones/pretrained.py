"""A timm architecture with weights from the hub or from `backbone.weights`."""

from abc import ABC
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

import torch
from pydantic import Field
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from gcdbench.components.backbones.base import Backbone, BackboneParams
from gcdbench.components.backbones.checkpoints import fit_positions, misfits, to_timm_names
from gcdbench.components.backbones.weights import HubWeights, LocalWeights
from gcdbench.core.errors import InputError, first_few
from gcdbench.core.settings import Location, NotInKey

if TYPE_CHECKING:
    from timm.models.vision_transformer import VisionTransformer

PAPERS_SIZE = 224


class PretrainedParams(BackboneParams):
    weights: Annotated[Location | None, NotInKey()] = Field(
        None,
        description="a .safetensors file, or a folder with model.safetensors; unset for the published ones",
    )
    antialias: bool = Field(True, description="smooth the position grid when it is resampled")


class Pretrained(Backbone, ABC):
    Params: ClassVar[type[BackboneParams]] = PretrainedParams
    timm_name: str
    published: HubWeights

    params: PretrainedParams

    @property
    def weights(self) -> HubWeights | LocalWeights:
        return LocalWeights(self.params.weights) if self.params.weights else self.published

    def fingerprint(self) -> str:
        return self.weights.fingerprint()

    def prepare(self, *, download: bool) -> None:
        if isinstance(self.weights, HubWeights) and self.weights.sha256:
            if download:
                self.weights.path()  # known to fit, which spares the import of timm
        elif download or self.weights.at_hand():
            self.load()

    def files(self) -> list[Path]:
        return [path] if (path := self.weights.at_hand()) else []

    def load(self) -> "VisionTransformer":
        model = self.unloaded()
        model.load_state_dict(self.state_for(model), assign=True)
        return model.eval()

    def state_for(self, model: Any) -> dict[str, Tensor]:
        try:
            stored = {name: tensor.float() for name, tensor in load_file(self.weights.path()).items()}
        except SafetensorError as error:
            raise InputError(
                f"backbone.weights: {self.weights.path()} is no whole safetensors file ({error}). Get it "
                "again."
            ) from None
        state = fit_positions(to_timm_names(stored), model, antialias=self.params.antialias)
        if wrong := misfits(state, model.state_dict()):
            raise InputError(
                f"backbone.weights: {self.weights} is of another architecture than '{self.params.name}' "
                f"({self.timm_name}). Choose the backbone that it was trained as.\n{first_few(wrong, 3)}"
            )
        return {name: value.clone() for name, value in state.items()}

    def unloaded(self) -> Any:
        return skeleton(self.timm_name, self.params.image_size)


def skeleton(timm_name: str, image_size: int | None, device: str = "meta") -> Any:
    import timm  # takes seconds, which validating a config should not

    with torch.device(device), torch.random.fork_rng(devices=[]):
        return timm.create_model(timm_name, img_size=image_size, num_classes=0)
