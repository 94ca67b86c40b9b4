"""`gcdbench run` with bf16's rounding at nearly float32's speed, for a CPU that lacks bf16.

Usage: python benchmarks/simulated_bf16.py run CONFIG --out DIR --set training.precision=bf16

bf16 hardware multiplies 16-bit operands, sums in float32 and rounds the result. So does this, with float32's
kernels. It is for measuring accuracy alone: torch's own emulation gives the same but is four times slower.
"""

import runpy
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
PRODUCTS = {aten.mm.default, aten.addmm.default, aten.bmm.default, aten.convolution.default}


class WidenedProducts(TorchDispatchMode):
    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in PRODUCTS and args[0].dtype == torch.bfloat16:
            wide = [each.float() if isinstance(each, torch.Tensor) else each for each in args]
            return function(*wide, **(kwargs or {})).bfloat16()
        return function(*args, **(kwargs or {}))


if __name__ == "__main__":
    with WidenedProducts():
        runpy.run_module("gcdbench", run_name="__main__")
