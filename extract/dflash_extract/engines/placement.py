"""Choosing the devices for each worker's copy of the target."""

import math
import os
from collections.abc import Callable

import torch

from dflash_shared.devices import pick_device
from dflash_shared.errors import DFlashError
from dflash_shared.processes import launched_rank, require_one_launcher

_WEIGHT_SHARE = 0.8  # of a GPU's memory; the rest is for activations
_WEIGHT_SHARE_IN_VLLM = 0.65  # which also needs a KV cache, and shares the first GPU with the worker


def worker_devices(
    device: str,
    weight_bytes: Callable[[], int],
    workers: int | None = None,
    gpus_per_worker: int | None = None,
    *,
    in_vllm: bool = False,
) -> list[list[str]]:
    """List the devices of this process, and then those of each worker that it is to start.

    Under torchrun it starts none. `weight_bytes` is called only if the number of GPUs depends on it. `in_vllm`
    rounds that number up to a power of two, so that it divides the target's heads.
    """
    _, world_size = launched_rank()
    require_one_launcher(workers)
    if device not in ("auto", "cuda") or not torch.cuda.is_available():
        if gpus_per_worker and gpus_per_worker > 1:
            raise DFlashError("--gpus-per-worker needs several visible GPUs and --device auto; leave it out")
        return [[str(pick_device(device))]] * (workers or 1)

    visible = torch.cuda.device_count()
    if gpus_per_worker is None:
        gpu_bytes = torch.cuda.get_device_properties(0).total_memory
        share = _WEIGHT_SHARE_IN_VLLM if in_vllm else _WEIGHT_SHARE
        needed = math.ceil(weight_bytes() / (share * gpu_bytes))
        if in_vllm:
            needed = 2 ** math.ceil(math.log2(needed))
        gpus_per_worker = min(needed, visible)  # a tight fit is worth a try when there are no more GPUs
    if world_size == 1:
        return share_out(visible, gpus_per_worker, workers)
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    groups = share_out(visible, gpus_per_worker, local_rank + 1)
    return [groups[local_rank]]


def share_out(gpus: int, gpus_per_worker: int, workers: int | None) -> list[list[str]]:
    """Give each worker its own run of GPUs. By default there are as many workers as the GPUs allow."""
    if workers is None:
        workers = max(1, gpus // gpus_per_worker)
    needed = workers * gpus_per_worker
    if needed > gpus:
        raise DFlashError(
            f"{workers} workers with {gpus_per_worker} GPUs each need more than the {gpus} that are visible; "
            "use fewer workers or a lower --gpus-per-worker"
        )
    names = [f"cuda:{index}" for index in range(needed)]
    return [names[first : first + gpus_per_worker] for first in range(0, needed, gpus_per_worker)]
