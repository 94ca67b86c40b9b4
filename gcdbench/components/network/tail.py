"""The blocks after the frozen prefix: timm's layers around an FFN variant."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gcdbench.components.ffn.base import FFN, Context, FFNOutput
from gcdbench.components.precision import full_precision, quick_attention
from gcdbench.core.errors import TrainingError
from gcdbench.core.registry import Read


@dataclass(frozen=True)
class Encoded:
    features: Tensor
    """The class token after the final norm, or what else the backbone pools: (rows, width)."""
    patches: Tensor | None
    """The patch tokens after the final norm, for a method that reads `patch_outputs`."""
    attention: Tensor | None
    """The class token's last attention (rows, heads, tokens), for a method that reads `attention`."""
    ffn_loss: Tensor | None
    ffn_logs: Mapping[str, Tensor]


class TailBlock(nn.Module):
    def __init__(self, block: Any, ffn: FFN, prefix_tokens: int) -> None:
        super().__init__()
        self.norm1, self.attn, self.ls1 = block.norm1, block.attn, block.ls1
        self.norm2, self.ffn, self.ls2 = block.norm2, ffn, block.ls2
        self.prefix_tokens = prefix_tokens
        self.has_plain_attention = _is_plain(block.attn) and _is_layer_norm(block.norm1)

    def forward(self, x: Tensor, masks: Tensor | None) -> tuple[Tensor, FFNOutput]:
        with quick_attention(x):
            x = x + self.ls1(self.attn(self.norm1(x)))
        z = self.norm2(x)
        context = Context(
            self.prefix_tokens,
            patch_inputs=z[:, self.prefix_tokens :].detach() if "patch_inputs" in self.ffn.reads else None,
            masks=masks if "masks" in self.ffn.reads else None,
        )
        output = self.ffn(z, context)
        return x + self.ls2(output.tokens), output

    def class_token(self, x: Tensor) -> tuple[Tensor, FFNOutput]:
        """The first row of `forward`, in value and gradient, without forming a key or a value."""
        patch_inputs = None
        if "patch_inputs" in self.ffn.reads:
            with torch.no_grad():
                patch_inputs = self.norm2(x + self.ls1(self.attn(self.norm1(x))))[:, self.prefix_tokens :]

        # Attention sums to 1, so the value layer can follow the weighted mean in place of preceding it.
        # So can the norm's scale and shift, which spares the gradient of every token.
        weight, bias = self._projection(2)
        means = _attend(self._class_queries(x), x, self.norm1.eps)[1] * self.norm1.weight + self.norm1.bias
        values = torch.einsum("bhd,hed->bhe", means, weight) + bias
        token = x[:, :1] + self.ls1(self.attn.proj(values.flatten(1)[:, None]))
        output = self.ffn(self.norm2(token), Context(self.prefix_tokens, patch_inputs))
        return token + self.ls2(output.tokens), output

    def class_attention(self, x: Tensor) -> Tensor:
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


def _is_layer_norm(norm: nn.Module) -> bool:
    return isinstance(norm, nn.LayerNorm) and norm.weight is not None and norm.bias is not None


def _is_plain(attention: Any) -> bool:
    """Whether nothing but biased linear layers stands around the softmax, as `class_token` assumes."""
    from timm.layers import Attention

    parts = {
        name for name, part in attention.named_children() if not isinstance(part, nn.Identity | nn.Dropout)
    }
    return type(attention) is Attention and parts == {"qkv", "proj"} and attention.qkv.bias is not None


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
    """Takes the cheapest exact path that serves what the method reads."""

    def __init__(
        self,
        blocks: Sequence[TailBlock],
        norm: nn.Module,
        reads: frozenset[Read],
        pool: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        """`pool` is for a backbone whose features are not just its class token."""
        super().__init__()
        if "attention" in reads and not (blocks[-1].has_plain_attention and blocks[-1].prefix_tokens):
            raise TrainingError(
                "The method reads the class token's attention, which this backbone cannot give."
            )
        self.pool = pool
        self.blocks: Any = nn.ModuleList(blocks)
        self.norm = norm
        self.reads = reads

    def forward(self, x: Tensor, masks: Tensor | None = None) -> Encoded:
        *earlier, last = self.blocks
        outputs = []
        for block in earlier:
            x, output = block(x, masks)
            outputs.append(output)
        attention = last.class_attention(x) if "attention" in self.reads else None
        whole = (
            "patch_outputs" in {*self.reads, *last.ffn.reads}
            or self.pool is not None
            or not last.has_plain_attention
        )
        x, output = last(x, masks) if whole else last.class_token(x)
        outputs.append(output)

        x = self.norm(x)
        losses = [output.loss for output in outputs if output.loss is not None]
        return Encoded(
            features=self.pool(x) if self.pool else x[:, 0],
            patches=x[:, last.prefix_tokens :] if "patch_outputs" in self.reads else None,
            attention=attention,
            ffn_loss=torch.stack(losses).sum() if losses else None,
            ffn_logs={
                f"{name}[{block}]": value.detach()
                for block, output in enumerate(outputs, start=-len(outputs))
                for name, value in output.logs.items()
            },
        )
