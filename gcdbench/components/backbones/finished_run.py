"""Reads a finished run as a backbone: the weights that it started from, with the blocks that it trained."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from gcdbench.components.backbones.weights import HubWeights, LocalWeights
from gcdbench.core.errors import InputError
from gcdbench.core.keys import file_digest, key_of

_TIMMS_NAMES = (
    (r"^ffn\.mlp\.", "mlp."),
    (r"^attn\.attention\.", "attn."),
    (r"\.base\.(weight|bias)$", r".\1"),
)


def weights_at(location: Path | None, published: HubWeights) -> "HubWeights | LocalWeights | RunWeights":
    """Returns the weights that a value of `backbone.weights` stands for."""
    if location is None:
        return published
    return RunWeights(location, published) if (location / "record.json").is_file() else LocalWeights(location)


class RunWeights:
    """The network of the run in `DIR/runs/HASH`, without its heads.

    Attributes:
        backbone: The settings that the run's backbone had.
        start: The weights that the run started from, which may be another run's.
    """

    is_identified = True

    def __init__(self, folder: Path, published: HubWeights) -> None:
        self._folder = folder
        try:
            record = json.loads((folder / "record.json").read_bytes())
            self.backbone, self._addons = record["spec"]["backbone"], record["spec"].get("addons", {})
            self._start_fingerprint = record["fingerprints"]["weights"]
            self.file = folder.parents[1] / "trainings" / record["training"] / "weights.safetensors"
        except (ValueError, KeyError, TypeError):
            raise self._refusal("has a damaged record. Run it again") from None
        if not self.file.is_file():
            raise self._refusal(
                "has no trained weights. It needs its whole output folder, and training.keep_weights: true"
            )
        start = self.backbone.get("weights")
        self.start = weights_at(Path(start) if start else None, published)

    def __str__(self) -> str:
        return str(self._folder)

    def fingerprint(self) -> str:
        return key_of([self._start_fingerprint, file_digest(self.file)])

    def on_disk(self) -> Path | None:
        return self.start.on_disk()

    def require_backbone(self, params: Any) -> None:
        """Refuses to be the weights of another backbone than the run's."""
        for setting in ("name", "model"):
            if (own := self.backbone.get(setting)) != getattr(params, setting, None):
                raise self._refusal(f"has backbone.{setting}: {own}. Set the same here")

    def trained(self, start: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Takes the tensors of `start` under timm's names, and puts the run's blocks in their place."""
        if self.start.fingerprint() != self._start_fingerprint:
            raise self._refusal(f"started from {self.start}, which has changed since. Restore it")
        stored = json.loads(self.file.with_name("training.json").read_bytes())["files"][self.file.name]
        if stored != file_digest(self.file):
            raise self._refusal("has damaged weights. Run it again")
        blocks = {
            (int(match[1]), match[2]): value
            for name, value in self._with_lora_merged(load_file(self.file)).items()
            if (match := re.fullmatch(r"tail\.blocks\.(\d+)\.(.*)", name))
        }
        depth = 1 + max(int(name.split(".")[1]) for name in start if name.startswith("blocks."))
        cut, state = depth - 1 - max(index for index, _ in blocks), dict(start)
        for (index, layer), value in blocks.items():
            name = layer
            for pattern, replacement in _TIMMS_NAMES:
                name = re.sub(pattern, replacement, name)
            # Models with rotary positions keep their layer scales in the block itself.
            names = (
                f"blocks.{cut + index}.{each}" for each in (name, re.sub(r"ls(\d)\.gamma", r"gamma_\1", name))
            )
            if not (place := next(filter(start.__contains__, names), None)):
                raise self._refusal(
                    f"has layers in its blocks that a plain ViT lacks, such as {layer}. Start from it with "
                    "a method's `parent_method` instead"
                )
            state[place] = value
        return state

    def _with_lora_merged(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        if lora := self._addons.get("lora"):
            for layer in [
                name.removesuffix(".base.weight") for name in weights if name.endswith(".base.weight")
            ]:
                change = weights.pop(f"{layer}.B") @ weights.pop(f"{layer}.A")
                weights[f"{layer}.base.weight"] += lora["alpha"] / lora["rank"] * change
        return weights

    def _refusal(self, cause: str) -> InputError:
        return InputError(f"backbone.weights: the run {self._folder} {cause}.")
