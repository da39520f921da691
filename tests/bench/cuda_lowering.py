"""Inductor's real CUDA lowering, and Triton's real compiler, on a machine without a GPU.

The traced code runs on fake CPU tensors. Each graph that `torch.compile` makes is copied, moved to a GPU that exists
only as a table of properties, and lowered. This needs PyPI's CUDA build of torch, which brings Triton and ptxas.
"""

import os
import re
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from types import SimpleNamespace
from unittest import mock

import torch
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import compile_fx
from torch._inductor.codecache import PyCodeCache
from torch._inductor.graph import GraphLowering
from torch._subclasses import FakeTensor, FakeTensorMode, fake_tensor
from torch.nn.attention import flex_attention
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

GPU = torch.device("cuda", 0)
# By compute capability: the name, the multiprocessors, the threads of each, and a block's shared memory.
GPUS = {90: ("NVIDIA H100 80GB HBM3", 132, 2048, 227 * 1024), 120: ("NVIDIA RTX PRO 6000", 188, 1536, 99 * 1024)}


class _Lowered(BaseException):
    """Leaves the compiler, past its handlers, before it tries to load a kernel."""


@contextmanager
def _imaginary_gpu(arch):
    import triton

    name, processors, threads, shared = GPUS[arch]
    properties = SimpleNamespace(name=name, gcnArchName="", major=arch // 10, minor=0, total_memory=80 << 30)
    vars(properties).update(multi_processor_count=processors, max_threads_per_multi_processor=threads, warp_size=32)
    vars(properties).update(regs_per_multiprocessor=1 << 16, max_threads_per_block=1024, L2_cache_size=50 << 20)
    vars(properties).update(shared_memory_per_block=48 << 10, shared_memory_per_block_optin=shared)
    vars(properties).update(shared_memory_per_multiprocessor=shared + 1024)
    driver = mock.Mock(**{"get_current_target.return_value": triton.backends.compiler.GPUTarget("cuda", arch, 32)})
    driver.utils.get_device_properties.return_value = {"max_shared_mem": shared}
    triton.runtime.driver.set_active(driver)
    answers = {"is_available": True, "device_count": 1, "current_device": 0, "is_bf16_supported": True}
    answers |= {"get_device_properties": properties, "get_device_capability": (arch // 10, 0), "get_device_name": name}
    answers |= dict.fromkeys(("_lazy_init", "_exchange_device", "_maybe_exchange_device", "set_rng_state"), 0)
    answers |= {"get_rng_state": torch.get_rng_state(), "is_current_stream_capturing": False}
    with ExitStack() as patches:
        for owner in (torch.cuda, CudaInterface, CudaInterface.Worker):
            for function in answers.keys() & set(dir(owner)):
                patches.enter_context(mock.patch.object(owner, function, return_value=answers[function]))
        patches.enter_context(mock.patch.object(FakeTensorMode, "avoid_device_init", True))
        patches.enter_context(mock.patch.object(fake_tensor, "init_gpu_context"))
        patches.enter_context(mock.patch("torch._inductor.runtime.triton_helpers.set_driver_to_gpu"))
        torch.utils._triton.has_triton.cache_clear()
        yield


def _move_to_gpu(graph):
    """Change the graph in place, with the subgraphs of FlexAttention's masks, and return its new inputs."""

    def moved(tensor):
        with tensor.fake_mode:
            return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=GPU)

    for module in graph.modules():
        for node in module.graph.nodes:
            node.args, node.kwargs = torch.fx.node.map_aggregate(
                (node.args, node.kwargs), lambda each: GPU if isinstance(each, torch.device) else each
            )
            node.meta["val"] = tree_map_only(FakeTensor, moved, node.meta.get("val"))
        module.recompile()
    return [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]


def _lowered(graph, arch, inspect, options):
    def stop(lowering):
        source, _ = lowering.codegen()
        raise _Lowered(inspect(lowering.scheduler.nodes, source.value))

    with _imaginary_gpu(arch), mock.patch.object(GraphLowering, "compile_to_module", stop):
        try:
            compile_fx.compile_fx_inner(graph, _move_to_gpu(graph), **options)
        except _Lowered as outcome:
            return outcome.args[0]
    raise AssertionError("the graph was not lowered")


def built_kernels(source, arch):
    """Compile each Triton kernel in a graph's generated code to machine code. Yields its name and shared memory.

    At run time the autotuner drops a configuration that needs too much of that, so the first that fits counts.
    """
    for name, text in re.findall(r"async_compile\.triton\(\s*'(\w+)', '''(.+?)'''", source, re.DOTALL):
        tuner = getattr(PyCodeCache.load(text), name)
        for config in tuner.configs:
            binary = tuner._precompile_config(config).kernel
            if binary.metadata.shared <= GPUS[arch][-1]:
                break
        assert binary.asm["cubin"]
        yield name, binary.metadata.shared


@contextmanager
def compiling_for_gpu(arch, fake_mode, inspect, on_call=lambda _: None):
    """Within this block `torch.compile` lowers for that GPU, and what it returns only works out shapes.

    inspect(nodes, source): is given a graph's scheduled kernels and its generated code.
    on_call: is given the result of `inspect` whenever that graph runs.
    """
    if torch.version.cuda is None:
        raise SystemExit("this needs the CUDA build of torch, though no GPU; install it from PyPI")
    os.environ["HF_HUB_OFFLINE"] = "1"
    real_compile = torch.compile
    kernel_options = flex_attention._apply_kernel_options

    def inner_compile(graph, inputs, **options):
        on_cpu = torch.fx.GraphModule(graph, deepcopy(graph.graph))
        found = _lowered(graph, arch, inspect, options)

        def run(arguments):
            on_call(found)
            with _disable_current_modes(), fake_mode:
                return on_cpu(*arguments)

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

    def as_on_a_gpu(*args, **kwargs):  # a CPU's FlexAttention has no backward pass, and so keeps nothing for it
        return kernel_options(*args, **kwargs) | {"OUTPUT_LOGSUMEXP": True}

    # The passes that are turned off here time kernels, or build their patterns on a real device.
    inductor = dict.fromkeys(("fx_graph_cache", "autotune_local_cache", "shape_padding", "pattern_matcher"), False)
    inductor |= {"use_joint_graph_passes": False, "use_static_cuda_launcher": False, "compile_threads": 1}
    with (
        mock.patch.object(torch, "compile", compile_),
        mock.patch.multiple(flex_attention, _validate_device=lambda *_: None, _apply_kernel_options=as_on_a_gpu),
        torch.backends.mkldnn.flags(enabled=False),
        torch._inductor.config.patch(inductor),
        torch._functorch.config.patch(force_non_lazy_backward_lowering=True, enable_autograd_cache=False),
    ):
        yield
