"""The least time that a GPU could take for some torch code, from a run of it on fake tensors.

A kernel costs the longer of its arithmetic and its memory traffic. An eager operator is one kernel. Under
`torch.compile` the kernels are those that Inductor makes for an H100. Launching one is free.
"""

import math
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from bench.cuda_lowering import compiling_for_gpu

# What an H100 sustains, a second. Its data sheet has 1,979 TFLOP/s in FP8, 989 in bfloat16 and 495 in TF32.
FLOAT8_RATE, BFLOAT16_RATE, TF32_RATE, FLOAT32_RATE, MEMORY_RATE = 1300e12, 700e12, 350e12, 50e12, 2.8e12
CACHED_ROW = 1 << 15  # a longer row that a kernel loops over twice is also read twice

_FREE = {"empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view", "lift_fresh", "_local_scalar_dense"}
_WRITES_ONLY = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_full", "zero_", "normal_", "uniform_"}
_GATHERS = {"index", "index_select", "gather", "embedding"}  # of their source they read only what they return
_SCATTERS = {"scatter_", "scatter_add_", "index_put_", "index_copy_", "index_add_"}


@dataclass(frozen=True)
class Kernel:
    name: str
    flops: float
    bytes: float
    rate: float = BFLOAT16_RATE

    @property
    def seconds(self):
        return max(self.flops / self.rate, self.bytes / MEMORY_RATE)


def size(tree):
    """Bytes in the tensors of a tree. A broadcast dimension counts once."""
    tensors = (getattr(each, "_local_tensor", each) for each in tree_leaves(tree) if isinstance(each, torch.Tensor))
    return sum(
        each.element_size() * math.prod(n for n, stride in zip(each.shape, each.stride(), strict=True) if stride)
        for each in tensors
    )


def eager_kernel(operator, args, kwargs, result):
    name = operator.overloadpacket.__name__
    kwargs = {key: value for key, value in kwargs.items() if key != "out"}
    if name in _WRITES_ONLY:
        traffic = size(result)
    elif name in _GATHERS:
        traffic = 2 * size(result)
    elif name in _SCATTERS:
        traffic = 2 * size(args[1:])
    elif name == "copy_":
        traffic = size(args)
    elif name.startswith(("_foreach", "_fused")) and name.endswith("_"):
        traffic = size(args) + size(args[0])
    else:
        traffic = size((args, kwargs, result))
    if operator.overloadpacket not in flop_registry:
        return Kernel(name, 0, traffic)
    flops = flop_registry[operator.overloadpacket](*args, **kwargs, out_val=result)
    return Kernel(name, flops, traffic, _rate(tree_leaves(args)[0].dtype))


def _rate(dtype):
    if dtype == torch.float32:
        return TF32_RATE if torch.backends.cuda.matmul.allow_tf32 else FLOAT32_RATE
    return FLOAT8_RATE if dtype.itemsize == 1 else BFLOAT16_RATE


class Meter(TorchDispatchMode):
    """Calls `record(kernel)` for each kernel that runs on fake tensors."""

    def __init__(self, record):
        super().__init__()
        self.record = record

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented  # it comes back as operators on the local shards
        result = operator(*args, **(kwargs or {}))
        on_device = any(isinstance(each, FakeTensor) for each in tree_leaves((args, result)))
        is_free = operator.is_view or operator.overloadpacket.__name__ in _FREE
        if on_device and not is_free and operator.namespace not in ("prim", "c10d", "profiler", "fsdp"):
            self.record(eager_kernel(operator, args, kwargs or {}, result))
        elif operator.namespace == "fsdp":  # each copies its sources, which it is given beside their destinations
            self.record(Kernel(operator.overloadpacket.__name__, 0, 2 * size(args[0])))
        return result


def _scheduled_kernel(node):
    traffic = node.get_read_write_buffers_sizes()
    call = (getattr(node.node, "python_kernel_name", None) or "") if node.is_extern() else ""
    if matmul := re.search(r"\.(mm|bmm|addmm|_scaled_mm)\b", call):
        left = node.node.inputs[1 if matmul[1] == "addmm" else 0]
        flops = 2 * int(node.node.get_numel() * left.get_size()[-1])
        return Kernel(matmul[1], flops, traffic, _rate(left.get_dtype()))
    if node.is_template():  # the caller knows its arithmetic, which depends on the mask
        is_backward = any("backward" in origin.name for origin in node.get_template_node().origins)
        return Kernel("flex backward" if is_backward else "flex", 0, traffic)
    if node.is_reduction() and node.group[1][-1] > CACHED_ROW:
        traffic = max(traffic, sum(each.get_read_write_buffers_sizes() for each in node.get_nodes()))
    return Kernel("fused", 0, traffic)


def compiling_to_kernels(record, fake_mode):
    """Within this context, what `torch.compile` returns records its kernels."""

    def record_all(kernels):
        for kernel in kernels:
            record(kernel)

    return compiling_for_gpu(90, fake_mode, lambda nodes, _: [_scheduled_kernel(node) for node in nodes], record_all)


def calling_files():
    """The names of the files on the stack, innermost first."""
    frame = sys._getframe(1)
    while frame:
        yield Path(frame.f_code.co_filename).stem
        frame = frame.f_back
