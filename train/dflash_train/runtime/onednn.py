"""Float32 matrix products through oneDNN on AMD's CPUs, where torch's own choice, MKL, is about a fifth slower."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_LEAST_WIDTH = 256  # with smaller matrices, passing every operator through Python costs more than is gained
_LONGEST_SUM = 3200
_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.mm.out)


def faster_products(device: torch.device, dtype: torch.dtype, width: int) -> AbstractContextManager[Any]:
    """Within this block, products of that type and about that width take the quickest library."""
    cpu = torch.cpu.get_capabilities()
    is_amd = "AMD" in cpu.get("cpu_name", "") and cpu.get("avx512_f", False)
    has_onednn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    pays = device.type == "cpu" and dtype == torch.float32 and width >= _LEAST_WIDTH
    return OneDnnProducts() if is_amd and has_onednn and pays else nullcontext()


class OneDnnProducts(TorchDispatchMode):
    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # so compiled code stays compiled, and only its calls of `mm` come here

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator not in _PRODUCTS or types or args[0].dtype != torch.float32 or not all(map(torch.numel, args)):
            return operator(*args, **kwargs)
        product = _product(*args)
        return kwargs["out"].copy_(product) if "out" in kwargs else product


def _product(left: Tensor, right: Tensor) -> Tensor:
    """A long sum is taken in parts that stay in the cache."""
    parts = math.ceil(len(right) / _LONGEST_SUM)
    first, *others = zip(left.tensor_split(parts, 1), right.tensor_split(parts), strict=True)
    total = _short_product(*first)
    for pair in others:
        total += _short_product(*pair)
    return total


def _short_product(left: Tensor, right: Tensor) -> Tensor:
    weight = right.T
    if not right.is_contiguous():  # with gaps between its rows, oneDNN would take a very slow loop
        weight = weight.contiguous()
    return torch.ops.mkldnn._linear_pointwise(left, weight, None, "none", [], "")
