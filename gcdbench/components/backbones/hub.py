"""Meta's ViT checkpoints from the Hugging Face hub, in timm's terms."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from gcdbench.errors import InputError
from gcdbench.keys import file_digest

_FILE = "model.safetensors"
_RENAMES = (
    (r"^embeddings\.cls_token", "cls_token"),
    (r"^embeddings\.position_embeddings", "pos_embed"),
    (r"^embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"^encoder\.layer\.", "blocks."),
    (r"\.attention\.attention\.", ".attn."),
    (r"\.attention\.output\.dense", ".attn.proj"),
    (r"\.layer_scale(\d)\.lambda1", r".ls\1.gamma"),
    (r"^layernorm\.", "norm."),
)
_PRETRAINING_ONLY = {"embeddings.mask_token"}


@dataclass(frozen=True)
class HubWeights:
    """Pinned by hash, so that keys are known before any download and a changed upload cannot move scores."""

    repository: str
    sha256: str

    def path(self) -> Path:
        """The checked file, downloaded if the hub's cache lacks it."""
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        found = try_to_load_from_cache(self.repository, _FILE)
        try:
            path = Path(found if isinstance(found, str) else hf_hub_download(self.repository, _FILE))
        except Exception as error:  # the hub's client raises its own, its HTTP library's and the system's
            raise InputError(
                f"backbone: the weights of {self.repository} are not cached, and the download failed "
                f"({type(error).__name__}). Connect to huggingface.co once, "
                "or set HF_HOME to a cache that has them."
            ) from None
        if file_digest(path) != self.sha256:
            raise InputError(
                f"backbone: {path} is not the published {self.repository} (SHA-256 {self.sha256}). "
                f"Delete {path.resolve()} to download it again."
            )
        return path


def to_timm_names(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    renamed = {}
    for name, tensor in weights.items():
        if name not in _PRETRAINING_ONLY:
            for pattern, replacement in _RENAMES:
                name = re.sub(pattern, replacement, name)
            renamed[name] = tensor
    for query in [name for name in renamed if ".attn.query." in name]:
        parts = [renamed.pop(query.replace("query", part)) for part in ("query", "key", "value")]
        renamed[query.replace("query", "qkv")] = torch.cat(parts)
    return renamed
