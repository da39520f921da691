"""Compilation and data parallelism, applied to the drafter from outside."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from dflash_train.group import Group
from dflash_train.model import Drafter


def compile_parts(drafter: Drafter) -> None:
    """All but attention, whose shapes follow the documents. Layers share their graphs, so depth costs no time."""
    torch._dynamo.config.optimize_ddp = False  # it would cut them up, and they are short enough to overlap with DDP
    parts: list[tuple[Any, str]] = [(layer, name) for layer in drafter.layers for name in ("project", "finish")]
    for module, name in [(drafter, "context"), *parts]:
        setattr(module, name, torch.compile(getattr(module, name), dynamic=False, fullgraph=True))


def distribute(drafter: Drafter, group: Group, device: torch.device, *, sharded: bool) -> nn.Module:
    """What to call in place of the drafter, so that its gradients are averaged over the group."""
    if group.size == 1:
        return drafter
    if not sharded:
        return DistributedDataParallel(drafter, broadcast_buffers=False, gradient_as_bucket_view=True)
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device.type, (group.size,))
    for module in (*drafter.layers, drafter):
        fully_shard(module, mesh=mesh)
    return drafter


def accumulating(model: nn.Module, *, last: bool) -> AbstractContextManager[None]:
    """DDP exchanges gradients only with a step's last row. FSDP does so with each, or it would hold them whole."""
    return model.no_sync() if isinstance(model, DistributedDataParallel) and not last else nullcontext()
