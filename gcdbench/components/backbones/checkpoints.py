"""Finds a ViT in a checkpoint from timm, `transformers`, Meta's code or a training script."""

import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gcdbench.components.backbones.weights import MERGE_ADAPTERS
from gcdbench.core.errors import InputError, first_few

_FIRST_LAYER = re.compile(r"(.*\.)??(?:patch_embed\.proj|embeddings\.patch_embeddings\.projection)\.weight")
_WRAPPERS = re.compile(r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_ADAPTER = re.compile(r"(?i)(?<![a-z])(lora|base_layer|adapters?)(?![a-z])")
_RENAMES = (
    (r"^blocks\.\d+\.(\d+)\.", r"blocks.\1."),  # DINOv2's training code groups its blocks in chunks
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
_BESIDE_THE_BACKBONE = re.compile(
    r"(embeddings\.)?mask_token|(head|head_dist|dino_head|ibot_head|classifier|pooler)\..*"
)


def find_backbone(tensors: Mapping[str, Tensor], prefix: str | None) -> dict[str, Tensor]:
    """Returns the tensors of the ViT in a checkpoint, without the prefix that nesting gave their names.

    A ViT is recognised by its patch embedding. If there is none, all tensors are returned.

    Args:
        tensors: Every tensor in the checkpoint.
        prefix: The start of the wanted ViT's names, for a checkpoint that holds several.
    """
    tensors = {_WRAPPERS.sub("", name): tensor for name, tensor in tensors.items()}
    starts = sorted({match[1] or "" for name in tensors if (match := _FIRST_LAYER.fullmatch(name))})
    networks: dict[str, dict[str, Tensor]] = {start: {} for start in starts}
    for name, tensor in tensors.items():
        if (start := max(filter(name.startswith, starts), key=len, default=None)) is not None:
            networks[start][name.removeprefix(start)] = tensor
    if not networks:
        return _require_merged(tensors)
    if prefix is None:
        # DINO and its successors evaluate their teacher.
        chosen = [start for start in starts if "teacher" in start.split(".")] or starts
    else:
        start = _WRAPPERS.sub("", f"{prefix.removesuffix('.')}.").removeprefix(".")
        chosen = [start] if start in starts else [each for each in starts if each.startswith(start)]
    if len(chosen) != 1:
        listed = first_few(repr(start.removesuffix(".")) for start in starts)
        raise InputError(f"backbone.weights_prefix: set it to one of the checkpoint's networks:\n{listed}")
    return _require_merged(networks[chosen[0]])


def _require_merged(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    if name := next(filter(_ADAPTER.search, tensors), None):
        raise InputError(f"backbone.weights: the checkpoint has adapters, such as {name}. {MERGE_ADAPTERS}")
    return tensors


def to_timm_names(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Renames a ViT's tensors as timm names them, and drops its heads."""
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
    """Resamples the position embeddings to the model's grid. Those of an unknown shape are left as is."""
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


def describe_mismatch(state: Mapping[str, Tensor], wanted: Mapping[str, Tensor]) -> str:
    """Sets the names and shapes in a checkpoint beside the model's. It is empty if they all match."""
    lists = {
        "Other shapes": [
            f"{name} has the shape {tuple(state[name].shape)}, not {tuple(tensor.shape)}"
            for name, tensor in wanted.items()
            if name in state and state[name].shape != tensor.shape
        ],
        "Found, but not expected": [name for name in state if name not in wanted],
        "Expected, but not found": [name for name in wanted if name not in state],
    }
    return "\n".join(f"{heading}:\n{first_few(names, 4)}" for heading, names in lists.items() if names)


def _is_square(count: int) -> bool:
    return count > 0 and math.isqrt(count) ** 2 == count
