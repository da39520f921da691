"""The least time that a GPU could take for some torch code, from a run of it on fake tensors.

A kernel costs the longer of its arithmetic and its memory traffic. An eager operator is one kernel. Under
`torch.compile` the kernels are those that Inductor's scheduler fuses for Triton. Launching one is free.
"""

import math
import sys
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch
from torch._inductor import compile_fx
from torch._inductor.debug import DebugContext
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

BFLOAT16_RATE, FLOAT32_RATE, MEMORY_RATE = 700e12, 50e12, 2.8e12  # an H100's, a second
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
    in_float32 = tree_leaves(args)[0].dtype == torch.float32
    return Kernel(name, flops, traffic, FLOAT32_RATE if in_float32 else BFLOAT16_RATE)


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


def fused_kernels(graph, inputs):
    """A compiled graph's kernels. Products and custom operators stay calls, and the rest is fused."""
    with V.set_fake_mode(torch._guards.detect_fake_mode(inputs)), V.set_debug_handler(DebugContext()), torch.no_grad():
        compile_fx.view_to_reshape(graph)
        compile_fx.fake_tensor_prop(graph, inputs)
        compile_fx.record_original_output_strides(graph)
        compile_fx._recursive_post_grad_passes(graph, is_inference=False)
        lowered = GraphLowering(graph, inputs, shape_env=compile_fx.shape_env_from_inputs(inputs))
        with V.set_graph_handler(lowered), V.set_extern_kernel_nodes([]):
            lowered.run(*inputs)
            lowered.init_wrapper_code()
            lowered._update_scheduler()
            return [_scheduled_kernel(node) for node in lowered.scheduler.nodes]


def _scheduled_kernel(node):
    origin = getattr(node.node, "origin_node", None) if node.is_extern() else None
    if origin is not None and getattr(origin.target, "overloadpacket", None) in flop_registry:
        args, kwargs = torch.fx.map_arg((origin.args, origin.kwargs), lambda each: each.meta["val"])
        return eager_kernel(origin.target, args, kwargs, origin.meta["val"])
    traffic = node.get_read_write_buffers_sizes()
    if node.is_reduction() and node.group[1][-1] > CACHED_ROW:
        traffic = max(traffic, sum(each.get_read_write_buffers_sizes() for each in node.get_nodes()))
    return Kernel("fused", 0, traffic)


@contextmanager
def compiling_to_kernels(record, fake_mode):
    """Within this block, what `torch.compile` returns records its kernels and generates no code."""
    real_compile = torch.compile

    def inner_compile(graph, inputs, **_):
        runnable = torch.fx.GraphModule(graph, deepcopy(graph.graph))
        kernels = fused_kernels(graph, inputs)

        def run(arguments):
            for kernel in kernels:
                record(kernel)
            with _disable_current_modes(), fake_mode:
                return runnable(*arguments)

        run._boxed_call = True
        return run

    def backend(graph, inputs):
        return compile_fx.compile_fx(graph, inputs, inner_compile=inner_compile)

    def compile_(function, **options):
        compiled = real_compile(function, backend=backend, **options)

        def call(*args, **kwargs):
            with _disable_current_modes():  # under one, dynamo would leave the function eager
                return compiled(*args, **kwargs)

        return call

    like_a_gpu = {"cpu_backend": "triton", "force_disable_caches": True}
    with (
        mock.patch.object(torch, "compile", compile_),
        mock.patch.object(torch._inductor.ir, "is_cpu", lambda _: False),  # for a CPU it would store every `exp`
        torch.backends.mkldnn.flags(enabled=False),
        torch._inductor.config.patch(like_a_gpu),
        torch._functorch.config.patch(force_non_lazy_backward_lowering=True),  # not later, under a `Meter`
    ):
        yield


def calling_files():
    """The names of the files on the stack, innermost first."""
    frame = sys._getframe(1)
    while frame:
        yield Path(frame.f_code.co_filename).stem
        frame = frame.f_back
