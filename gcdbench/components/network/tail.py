"""The blocks after the frozen prefix: timm's layers around an FFN variant."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

from gcdbench.components.compiling import compiled
from gcdbench.components.ffn.base import FFN, Context, FFNOutput
from gcdbench.components.network.attention import watching
from gcdbench.components.network.layers import is_unchanged, layer_types
from gcdbench.components.pieces import rows_at_once
from gcdbench.components.precision import full_precision, quick_attention
from gcdbench.core.errors import TrainingError
from gcdbench.core.registry import Read

_TOKENS_AT_ONCE = 2100
"""On a CPU a block runs on pieces of this size. Smaller ones would spend their time on casting weights."""


@dataclass(frozen=True)
class Encoded:
    """The network's output for a batch.

    Attributes:
        features: The class token after the final norm, or whatever else the backbone pools: `(rows, D)`.
        patches: The patch tokens after the final norm, `(rows, N, D)`. None unless `reads` has
            `patch_outputs`.
        attention: The class token's attention in the last block, `(rows, heads, tokens)`. The last N columns
            are the patches. The class token, any registers and any prompts come before them. None unless
            `reads` has `attention`.
        ffn_loss: The FFN variant's own loss, if it has one. The engine adds it to the method's.
        ffn_logs: What the FFN variant logs, by name and block.
        tokens: The frozen blocks' output, `(rows, tokens, D)`, from which a teacher's last blocks can start.
    """

    features: Tensor
    patches: Tensor | None
    attention: Tensor | None
    ffn_loss: Tensor | None
    ffn_logs: Mapping[str, Tensor]
    tokens: Tensor | None = None


class TailBlock(nn.Module):
    """One trained block. A module that wraps it whole must have the same `forward`.

    The engine builds it. As the last block it computes the class token alone, unless it is wrapped or hooked.

    Args:
        block: The pretrained timm block.
        ffn: The FFN variant that takes the place of its MLP.
        prefix_tokens: The number of tokens before the patches.
        tokens: The number of tokens in a view. Any further ones are taken as prompts.

    Attributes:
        norm1: The norm before the attention.
        attn: The attention.
        norm2: The norm before the FFN.
        ffn: The FFN.
    """

    def __init__(self, block: Any, ffn: FFN, prefix_tokens: int, tokens: int | None = None) -> None:
        super().__init__()
        self.norm1, self.attn, self.ls1 = block.norm1, block.attn, block.ls1
        self.norm2, self.ffn, self.ls2 = block.norm2, ffn, block.ls2
        self.prefix_tokens, self.tokens = prefix_tokens, tokens
        self.compiles = False
        """Whether training takes a compiled path, as far as the block's layers are known to allow it."""
        # Noted now, since an add-on may later wrap the FFN or any other layer.
        self.ffn_reads, self._known_layers = ffn.reads, layer_types(self)

    @property
    def has_plain_attention(self) -> bool:
        """Whether the attention is exactly what `class_token` computes. An unknown wrapper makes it false."""
        return _is_plain(self.attn) and _is_layer_norm(self.norm1)

    @property
    def _allows_shortcuts(self) -> bool:
        """The faster paths hold only for layers that they know, so a wrapper or a hook turns them off."""
        unchanged = is_unchanged(self, self._known_layers)
        return unchanged and self.has_plain_attention

    @property
    def allows_class_token_alone(self) -> bool:
        """Whether `class_token` may stand in for `forward`."""
        return self._allows_shortcuts and "patch_outputs" not in self.ffn_reads

    @property
    def _allows_pieces(self) -> bool:
        # A plugin that extends a built-in FFN inherits its flag, but may add a loss or mix the images.
        is_built_in = type(self.ffn).__module__.startswith("gcdbench.components.")
        return self._allows_shortcuts and is_built_in and self.ffn._treats_each_image_alone

    @property
    def _is_compiled(self) -> bool:
        return self.compiles and self.training and self._allows_pieces

    def forward(self, x: Tensor, masks: Tensor | None) -> tuple[Tensor, FFNOutput]:
        """Computes every token.

        Args:
            x: The class token, any registers and the patches, `(rows, T, D)`. Append extra tokens, such as
                prompts, at the end. Every FFN treats them as it treats registers.
            masks: ConGCD's masks of the patches, or None. Pass them on as they are.

        Returns:
            The tokens in the shape and order of `x`, and the FFN's output with its loss and logs.
        """
        extra = x.shape[1] - (self.tokens or x.shape[1])
        if extra <= 0:
            return self._every_token(x, masks, self.prefix_tokens)
        # An FFN expects the patches last, so the extra tokens pass through the block as registers do.
        first = self.prefix_tokens
        x, output = self._every_token(_rolled(x, first, extra), masks, first + extra)
        return _rolled(x, first, -extra), output

    def _every_token(self, x: Tensor, masks: Tensor | None, first_patch: int) -> tuple[Tensor, FFNOutput]:
        if self._is_compiled:
            return compiled(TailBlock._whole, self, x, masks, self._self_attention, first_patch)
        attend, images = self._attention_for(x), _images_at_once(x)
        if images >= len(x) or not self._allows_pieces:
            return self._whole(x, masks, attend, first_patch)
        parts = x.split(images)
        mask_parts = [None] * len(parts) if masks is None else masks.split(images)
        # With the cache, the pieces would share one bf16 copy of each weight, and sum its gradient in bf16.
        with _without_autocast_cache(x):
            results = [
                self._whole(*pair, attend, first_patch) for pair in zip(parts, mask_parts, strict=True)
            ]
        tokens = torch.cat([part for part, _ in results])
        logs = {
            name: torch.stack([output.logs[name] * len(part) for part, output in results]).sum(dim=0) / len(x)
            for name in results[0][1].logs
        }
        return tokens, FFNOutput(tokens, logs=logs)

    def _self_attention(self, x: Tensor) -> Tensor:
        return self.attn(self.norm1(x))

    def _attention_for(self, x: Tensor) -> Callable[[Tensor], Tensor]:
        """Returns a function that equals `_self_attention`."""
        # An adapted layer's weight is computed, so no folded one can take its place.
        can_fold = self._allows_shortcuts and type(self.attn.qkv) is nn.Linear
        if x.requires_grad or not (torch.is_grad_enabled() and can_fold):
            return self._self_attention
        # The tokens need no gradient, unless it is for the norm's scale and shift. Folding those into the
        # next layer spares that matrix product.
        norm, qkv = self.norm1, self.attn.qkv
        folded = {
            "qkv.weight": qkv.weight * norm.weight,
            "qkv.bias": qkv.bias + (qkv.weight * norm.bias).sum(dim=1),
        }
        return lambda tokens: functional_call(
            self.attn, folded, F.layer_norm(tokens, norm.normalized_shape, eps=norm.eps)
        )

    def _whole(
        self, x: Tensor, masks: Tensor | None, attend: Callable[[Tensor], Tensor], first_patch: int
    ) -> tuple[Tensor, FFNOutput]:
        with quick_attention(x):
            x = x + self.ls1(attend(x))
        z = self.norm2(x)
        context = Context(
            first_patch,
            patch_inputs=z[:, first_patch:].detach() if "patch_inputs" in self.ffn_reads else None,
            masks=masks if "masks" in self.ffn_reads else None,
        )
        output = self.ffn(z, context)
        return x + self.ls2(output.tokens), output

    def class_token(self, x: Tensor) -> tuple[Tensor, FFNOutput]:
        """Equals the first row of `forward` in value and gradient, but never forms a key or a value."""
        patch_inputs = self._patch_inputs(x) if "patch_inputs" in self.ffn_reads else None

        # Attention sums to 1, so the value layer can follow the weighted mean in place of preceding it.
        # So can the norm's scale and shift, which spares the gradient of every token.
        (weight, bias), token = self._projection(2), x[:, :1]
        queries, images = self._class_queries(token), _images_at_once(x)
        parts = zip(queries.split(images), x.split(images), strict=True)
        means = torch.cat([_attend(*pair, self.norm1.eps)[1] for pair in parts])
        values = torch.einsum("bhd,hed->bhe", means * self.norm1.weight + self.norm1.bias, weight) + bias
        token = token + self.ls1(self.attn.proj(values.flatten(1)[:, None]))
        output = self.ffn(self.norm2(token), Context(self.prefix_tokens, patch_inputs))
        return token + self.ls2(output.tokens), output

    @torch.no_grad()
    def _patch_inputs(self, x: Tensor) -> Tensor:
        # Before torch 2.11, autocast would reuse these gradient-free casts for the class token.
        with _without_autocast_cache(x), quick_attention(x):
            if self._is_compiled:
                return compiled(TailBlock._ffn_inputs_of_patches, self, x.detach())
            return torch.cat([self._ffn_inputs_of_patches(part) for part in x.split(_images_at_once(x))])

    def _ffn_inputs_of_patches(self, x: Tensor) -> Tensor:
        return self.norm2(x + self.ls1(self._self_attention(x)))[:, self.prefix_tokens :]

    def class_attention(self, x: Tensor) -> Tensor:
        """The class token's attention, (rows, heads, tokens), in a block that allows shortcuts."""
        return _attend(self._class_queries(x), x, self.norm1.eps)[0]

    def _class_queries(self, x: Tensor) -> Tensor:
        # The key layer and the norm's scale move to the query's side. Their biases cancel in the softmax.
        (query_weight, query_bias), (key_weight, _) = self._projection(0), self._projection(1)
        query = torch.einsum("bd,hed->bhe", self.norm1(x[:, 0]), query_weight) + query_bias
        return torch.einsum("bhe,hed->bhd", query * self.attn.scale, key_weight) * self.norm1.weight

    def _projection(self, part: int) -> tuple[Tensor, Tensor]:
        """The query (0), key (1) or value (2) layer, by head."""
        shape = (3, self.attn.num_heads, -1)
        return self.attn.qkv.weight.unflatten(0, shape)[part], self.attn.qkv.bias.unflatten(0, shape)[part]


def _rolled(x: Tensor, first: int, shift: int) -> Tensor:
    return torch.cat([x[:, :first], x[:, first:].roll(shift, dims=1)], dim=1)


def _images_at_once(x: Tensor) -> int:
    return rows_at_once(x, x.shape[1], _TOKENS_AT_ONCE)


def _without_autocast_cache(x: Tensor) -> torch.autocast:
    device = x.device.type
    dtype, enabled = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
    return torch.autocast(device, dtype, enabled=enabled, cache_enabled=False)


def _is_layer_norm(norm: Any) -> bool:
    from timm.layers import LayerNorm

    return type(norm) in (nn.LayerNorm, LayerNorm) and norm.weight is not None and norm.bias is not None


def _is_plain(attention: Any) -> bool:
    """Whether nothing but two linear layers, with biases, stands around the softmax."""
    from timm.layers import Attention

    parts = {
        name: layer_types(part)[""]
        for name, part in attention.named_children()
        if not isinstance(part, nn.Identity) and not (isinstance(part, nn.Dropout) and part.p == 0)
    }
    plain = type(attention) is Attention and parts == {"qkv": nn.Linear, "proj": nn.Linear}
    return plain and attention.qkv.bias is not None


@full_precision
def _attend(queries: Tensor, x: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """The attention over the standardised tokens, and their means under it.

    Those tokens are never formed: their centring moves to the queries and the means, and their scale to the
    attention.
    """
    variances = torch.linalg.vector_norm(x, dim=-1).square() / x.shape[-1] - x.mean(dim=-1).square()
    scales = (variances.clamp_min(0) + epsilon).rsqrt()[:, None]
    attention = (_centred(queries) @ x.mT * scales).softmax(dim=-1)
    return attention, _centred((attention * scales) @ x)


def _centred(rows: Tensor) -> Tensor:
    return rows - rows.mean(dim=-1, keepdim=True)


class Tail(nn.Module):
    """The blocks after the frozen prefix. It takes the cheapest exact path that serves what is read."""

    def __init__(
        self,
        blocks: Sequence[TailBlock],
        norm: nn.Module,
        reads: frozenset[Read],
        pool: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        """`pool` makes the features, for a backbone that does not just take its class token."""
        super().__init__()
        self.gives_attention = blocks[-1].has_plain_attention and blocks[-1].prefix_tokens > 0
        if "attention" in reads and not self.gives_attention:
            raise TrainingError(
                "The method reads the class token's attention, which this backbone cannot give."
            )
        self.pool, self.prefix_tokens = pool, blocks[-1].prefix_tokens
        self.blocks: Any = nn.ModuleList(blocks)
        self.norm = norm
        self.reads = reads

    @property
    def unwrapped(self) -> list[TailBlock]:
        """The trained blocks themselves, whatever wraps them."""
        return _blocks_in(self.blocks)

    def forward(self, x: Tensor, masks: Tensor | None = None) -> Encoded:
        *earlier, last = self.blocks
        tokens, outputs, attention = x, [], None
        for block in earlier:
            x, output = _call(block, x, masks)
            outputs.append(output)
        is_known = type(last) is TailBlock and last._allows_shortcuts and x.shape == tokens.shape
        if "attention" in self.reads and not is_known:
            with watching([block.attn for block in _blocks_in(last)], len(x)) as watched:
                x, output = _call(last, x, masks)
            attention = watched()
        else:
            attention = last.class_attention(x) if "attention" in self.reads else None
            is_alone = is_known and "patch_outputs" not in self.reads | last.ffn_reads and self.pool is None
            x, output = last.class_token(x) if is_alone else _call(last, x, masks)
        outputs.append(output)

        x = self.norm(x[:, : tokens.shape[1]])  # without any prompts that a wrapper has left
        losses = [output.loss for output in outputs if output.loss is not None]
        return Encoded(
            features=self.pool(x) if self.pool else x[:, 0],
            patches=x[:, self.prefix_tokens :] if "patch_outputs" in self.reads else None,
            attention=attention,
            ffn_loss=torch.stack(losses).sum() if losses else None,
            ffn_logs={
                f"{name}[{block}]": value.detach()
                for block, output in enumerate(outputs, start=-len(outputs))
                for name, value in output.logs.items()
            },
            tokens=tokens,
        )


def _blocks_in(module: nn.Module) -> list[TailBlock]:
    return [each for each in module.modules() if isinstance(each, TailBlock)]


def _call(block: nn.Module, x: Tensor, masks: Tensor | None) -> tuple[Tensor, FFNOutput]:
    result = block(x, masks)
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], FFNOutput)):
        raise TrainingError(
            f"{type(block).__name__} stands for a trained block, so it must return both results of "
            "`tokens, ffn_output = block(x, masks)`."
        )
    return result
