"""Float32 matrix products through oneDNN on AMD's CPUs, where torch's own choice, MKL, is about a fifth slower.

A dispatch mode swaps the library. That sends every operator through Python, so it pays only for wide matrices.
"""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_LEAST_WIDTH = 256  # with smaller matrices, the dispatch mode costs more than it gains
_LONGEST_SUM = 3200  # a longer inner dimension is cut into parts that stay in the cache
_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.mm.out)


def faster_products(device: torch.device, dtype: torch.dtype, width: int) -> AbstractContextManager[Any]:
    """Return a context in which products of this dtype, and of about this width, take the quickest library."""
    cpu = torch.cpu.get_capabilities()
    is_amd = "AMD" in cpu.get("cpu_name", "") and cpu.get("avx512_f", False)
    has_onednn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    pays = device.type == "cpu" and dtype == torch.float32 and width >= _LEAST_WIDTH
    if is_amd and has_onednn and pays:
        return OneDnnProducts()
    return nullcontext()


class OneDnnProducts(TorchDispatchMode):
    """Sends `mm` of plain float32 tensors to oneDNN, and leaves every other operator as it is."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # so compiled code stays compiled, and only its calls of `mm` come here

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # `types` lists the tensor subclasses among the arguments, such as DTensor. They have their own dispatch.
        if operator not in _PRODUCTS or types:
            return operator(*args, **kwargs)
        left, right = args
        if left.dtype != torch.float32 or left.numel() == 0 or right.numel() == 0:
            return operator(*args, **kwargs)

        product = _product(left, right)
        if "out" in kwargs:
            return kwargs["out"].copy_(product)
        return product


def _product(left: Tensor, right: Tensor) -> Tensor:
    """Multiply left: [rows, inner] by right: [inner, columns], as a sum over parts of the inner dimension."""
    parts = math.ceil(len(right) / _LONGEST_SUM)
    left_parts = left.tensor_split(parts, dim=1)
    right_parts = right.tensor_split(parts, dim=0)
    total = _short_product(left_parts[0], right_parts[0])
    for part in range(1, parts):
        total += _short_product(left_parts[part], right_parts[part])
    return total


def _short_product(left: Tensor, right: Tensor) -> Tensor:
    weight = right.T  # the operator is a linear layer, whose weight is [columns, inner]
    if not right.is_contiguous():  # with gaps between its rows, oneDNN would take a very slow loop
        weight = weight.contiguous()
    return torch.ops.mkldnn._linear_pointwise(left, weight, None, "none", [], "")  # no bias and no activation
