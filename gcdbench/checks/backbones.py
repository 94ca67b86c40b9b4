"""The contract of backbones. Published weights that are not on this machine are replaced by made-up ones."""

from typing import Any

import torch
from torch import Tensor

from gcdbench.checks.contract import (
    Check,
    NotApplicableError,
    Subject,
    differing,
    gpu_check,
    in_another_process,
    require,
)
from gcdbench.components.backbones.pretrained import Pretrained
from gcdbench.components.network.encoder import Encoder
from gcdbench.components.network.inputs import Inputs
from gcdbench.components.network.tail import TailBlock
from gcdbench.config.recipes import component_spec
from gcdbench.core import registry
from gcdbench.engine import hardware


def _backbone(subject: Subject) -> Any:
    """Builds the backbone for images of two by two patches, unless the user set a size."""
    known = getattr(subject.component, "architecture", None) or subject.build().architecture
    backbone = subject.build(image_size=2 * known.patch_size)
    if isinstance(backbone, Pretrained) and not backbone.files():
        backbone.state_for = _made_up_weights  # type: ignore[method-assign]
    return backbone


def _made_up_weights(model: Any) -> dict[str, Tensor]:
    noise = 0.02 * torch.randn(10_007, generator=torch.Generator().manual_seed(0))
    return {
        name: noise.repeat(weight.numel() // len(noise) + 1)[: weight.numel()].view(weight.shape)
        + (weight.ndim == 1 and not name.endswith("bias"))
        for name, weight in model.state_dict().items()
    }


def _pixels(backbone: Any) -> Tensor:
    return torch.randn(2, 3, backbone.params.image_size, backbone.params.image_size)


def _encoder(backbone: Any) -> Encoder:
    return Encoder(backbone, component_spec("ffn", {"name": "standard"}), frozenset(), None)


@torch.no_grad()
def shapes(subject: Subject) -> None:
    backbone = _backbone(subject)
    model, declared = backbone.load(), backbone.architecture
    found = {
        "patch_size": model.patch_embed.patch_size[0],
        "width": model.embed_dim,
        "depth": len(model.blocks),
        "prefix_tokens": model.num_prefix_tokens,
    }
    for name, value in found.items():
        require(
            getattr(declared, name) == value,
            f"The model's {name} is {value}. Declare that in `architecture`.",
        )
    require(
        isinstance(backbone.fingerprint(), str),
        "fingerprint() returned no text. Return a hash of the weights.",
    )
    finite_features(subject)


@torch.no_grad()
def finite_features(subject: Subject) -> None:
    backbone, device = _backbone(subject), hardware.device()
    encoded = _encoder(backbone).to(device)(Inputs(pixels=_pixels(backbone).to(device)))
    require(encoded.features.isfinite().all(), "Its features are not finite. Check the weights.")


def repeatability(subject: Subject) -> None:
    backbone, models, fingerprints = _backbone(subject), [], set()
    for process in (1, 2):
        with in_another_process(process):
            models.append(backbone.load())
            fingerprints.add(_backbone(subject).fingerprint())
    first, second = models
    require(first is not second, "load() returned the same model twice. Build a new one in every call.")
    same = all(map(torch.equal, first.state_dict().values(), second.state_dict().values()))
    require(same, "Two loads differ. Load every weight, or seed those that are random.")
    require(len(fingerprints) == 1, "Two fingerprints differ. Make it depend on the weights alone.")


def fast_path(subject: Subject) -> None:
    backbone = _backbone(subject)
    pixels, model, encoder = _pixels(backbone), backbone.load().eval(), _encoder(backbone)
    encoder.tail.train()
    ours = encoder(Inputs(pixels=pixels)).features
    with torch.no_grad():
        theirs = model.forward_head(model.forward_features(pixels), pre_logits=True)
    require(
        not differing({"": theirs}, {"": ours}, 1e-3),
        "Its features change when it is cut into frozen and trained blocks. Use timm's own blocks, without "
        "dropout.",
    )


@torch.no_grad()
def every_ffn_variant(subject: Subject) -> None:
    backbone = _backbone(subject)
    if obstacle := backbone.architecture.obstacle_to_variants:
        raise NotApplicableError(obstacle)
    last = backbone.load().blocks[-1]
    tokens = torch.randn(2, backbone.tokens, backbone.architecture.width)
    for name in registry.names("ffn"):
        if ("ffn", name) not in registry.plugins():
            params = component_spec("ffn", {"name": name})
            block = TailBlock(
                last, registry.build("ffn", params, last.mlp), backbone.architecture.prefix_tokens
            )
            require(
                block(tokens, None)[0].isfinite().all(),
                f"With the FFN '{name}' its features are not finite. Check the weights.",
            )


BACKBONE = [
    Check(
        "shapes", shapes, "load() must return a timm VisionTransformer for `params.image_size`.", blocks=True
    ),
    Check("repeatability", repeatability, blocks=True),
    Check("fast and full path", fast_path, "Use timm's own blocks."),
    Check(
        "every FFN variant",
        every_ffn_variant,
        "Use timm's Mlp, or set `obstacle_to_variants` in `architecture`.",
    ),
    gpu_check(finite_features),
]
