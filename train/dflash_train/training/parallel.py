"""Compilation and data parallelism, applied to the drafter from outside.

With several ranks, FSDP2 gives each a slice of the rows of every float32 weight and of the optimiser's
state. A step gathers the weights in the type of the products, and reduces the gradients in that type. So
on a GPU half the bytes travel, and every pass over the weights is shared out.
"""

from typing import Any

import torch

from dflash_train.drafter.model import Drafter
from dflash_train.runtime.ranks import Ranks


def compile_parts(drafter: Drafter) -> None:
    """Compile the forward pass except for attention, which compiles its own kernel.

    The layers share their graphs, so a deeper drafter takes no longer to compile.
    """
    _compile_method(drafter, "context")
    _compile_method(drafter, "output")
    for layer in drafter.layers:
        _compile_method(layer, "project")
        _compile_method(layer, "finish")
    for name in drafter.kind.networks:
        _compile_method(drafter.get_submodule(name), "forward")


def _compile_method(module: torch.nn.Module, name: str) -> None:
    setattr(module, name, torch.compile(getattr(module, name), dynamic=False, fullgraph=True))


def shard(drafter: Drafter, ranks: Ranks, device: torch.device, dtype: torch.dtype, *, save_memory: bool) -> None:
    """Split the drafter's weights over the ranks, in place. Its backward pass then averages the gradients over them.

    save_memory: free a layer's gathered weights after its forward pass, and gather them again for the backward one.
    """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = init_device_mesh(device.type, (ranks.world_size,))
    # The states and the rotations stay in float32.
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=dtype, cast_forward_inputs=False)
    for layer in drafter.layers:
        fully_shard(layer, mesh=mesh, mp_policy=policy, reshard_after_forward=save_memory)
    # A successor's tables are used after the forward pass, by its loss, so these weights stay gathered.
    fully_shard(drafter, mesh=mesh, mp_policy=policy, reshard_after_forward=False)


def communicate_after_backward(sharded: Any, *, wanted: bool) -> None:
    """Choose whether the next backward pass reduces its gradients and frees the gathered weights.

    If it does not, both stay on this rank for the step's next row, which saves traffic and costs memory.
    """
    sharded.set_requires_gradient_sync(wanted)
    sharded.set_reshard_after_backward(wanted)
