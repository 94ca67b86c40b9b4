"""ViT checkpoints in the terms of timm, from those of `transformers`, Meta's code or timm itself."""

import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

_RENAMES = (
    (r"^((module|teacher|backbone|model|vit|dinov2|dinov2_with_registers)\.)+", ""),
    (r"^embeddings\.cls_token", "cls_token"),
    (r"^(embeddings\.)?register_tokens", "reg_token"),
    (r"^embeddings\.position_embeddings", "pos_embed"),
    (r"^embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"^encoder\.layer\.", "blocks."),
    (r"\.attention\.attention\.", ".attn."),
    (r"\.attention\.output\.dense", ".attn.proj"),
    (r"\.layer_scale(\d)\.lambda1", r".ls\1.gamma"),
    (r"\.layernorm_before\.", ".norm1."),
    (r"\.layernorm_after\.", ".norm2."),
    (r"\.intermediate\.dense", ".mlp.fc1"),
    (r"\.output\.dense", ".mlp.fc2"),
    (r"^layernorm\.", "norm."),
)
_BESIDE_THE_BACKBONE = re.compile(r"(embeddings\.)?mask_token|(head|head_dist|classifier|pooler)\..*")


def to_timm_names(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    renamed = {}
    for name, tensor in weights.items():
        for pattern, replacement in _RENAMES:
            name = re.sub(pattern, replacement, name)
        if not _BESIDE_THE_BACKBONE.fullmatch(name):
            renamed[name] = tensor
    for query in [name for name in renamed if ".attn.query." in name]:
        parts = [renamed.pop(query.replace("query", part), None) for part in ("query", "key", "value")]
        renamed[query.replace("query", "qkv")] = torch.cat([part for part in parts if part is not None])
    return renamed


def fit_positions(state: Mapping[str, Tensor], model: Any, *, antialias: bool) -> dict[str, Tensor]:
    """Resample the position grid to the model's. What cannot be fitted is left for `misfits` to name."""
    from timm.layers import resample_abs_pos_embed

    fitted, positions = dict(state), state.get("pos_embed")
    if positions is None or model.pos_embed is None or positions.ndim != 3:
        return fitted
    prefix = 0 if model.no_embed_class else model.num_prefix_tokens
    if not prefix and _is_square(positions.shape[1] - 1) and "cls_token" in state:
        # Meta's models with registers give the class token a position, which timm folds into the token.
        fitted["cls_token"], positions = state["cls_token"] + positions[:, :1], positions[:, 1:]
    if _is_square(positions.shape[1] - prefix):
        fitted["pos_embed"] = resample_abs_pos_embed(
            positions, list(model.patch_embed.grid_size), num_prefix_tokens=prefix, antialias=antialias
        )
    return fitted


def misfits(state: Mapping[str, Tensor], wanted: Mapping[str, Tensor]) -> list[str]:
    return [
        *(
            f"{name} has the shape {tuple(state[name].shape)}, not {tuple(tensor.shape)}"
            for name, tensor in wanted.items()
            if name in state and state[name].shape != tensor.shape
        ),
        *(f"{name} is missing" for name in wanted if name not in state),
        *(f"{name} has no place in the model" for name in state if name not in wanted),
    ]


def _is_square(count: int) -> bool:
    return count > 0 and math.isqrt(count) ** 2 == count
