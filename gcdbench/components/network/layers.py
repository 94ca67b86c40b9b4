"""Describes a module's layers, so that a faster path can tell whether it still knows them."""

from torch import nn

from gcdbench.components.network.low_rank import LowRankLinear


def layer_types(module: nn.Module) -> dict[str, type]:
    """The type of each layer in `module`, by name. An adapted linear layer counts as one linear layer."""
    if type(module) is LowRankLinear and type(module.base) is nn.Linear:
        return {"": nn.Linear}
    types: dict[str, type] = {"": type(module)}
    for name, child in module.named_children():
        types |= {f"{name}.{inner}".rstrip("."): kind for inner, kind in layer_types(child).items()}
    return types


def is_unchanged(module: nn.Module, known: dict[str, type]) -> bool:
    """Whether a module still has the layers that `layer_types` gave for it, and none of them is hooked."""
    return layer_types(module) == known and not any(map(_has_hooks, module.modules()))


def _has_hooks(module: nn.Module) -> bool:
    forward = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
    return bool(forward or module._backward_hooks or module._backward_pre_hooks)
