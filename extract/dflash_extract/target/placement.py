"""Which devices each worker's copy of the target lies on."""

import math
import os
from collections.abc import Callable

import torch

from dflash_shared.devices import pick_device
from dflash_shared.errors import DFlashError
from dflash_shared.processes import launched_rank, require_one_launcher

_WEIGHT_SHARE = 0.8  # of a GPU's memory; the rest is for activations


def worker_devices(
    device: str, weight_bytes: Callable[[], int], workers: int | None = None, gpus_per_worker: int | None = None
) -> list[list[str]]:
    """For each worker that this process stands for, itself first."""
    launched = launched_rank()[1] > 1
    require_one_launcher(workers)
    if device not in ("auto", "cuda") or not torch.cuda.is_available():
        if (gpus_per_worker or 1) > 1:
            raise DFlashError("--gpus-per-worker needs several visible GPUs and --device auto; leave it out")
        return [[str(pick_device(device))]] * (workers or 1)
    memory = torch.cuda.get_device_properties(0).total_memory
    each = gpus_per_worker or math.ceil(weight_bytes() / (_WEIGHT_SHARE * memory))
    # A tight fit is still worth a try when there are no more GPUs to spread over.
    each = each if gpus_per_worker else min(each, torch.cuda.device_count())
    rank = int(os.environ.get("LOCAL_RANK", 0))
    groups = share_out(torch.cuda.device_count(), each, rank + 1 if launched else workers)
    return groups[-1:] if launched else groups


def share_out(gpus: int, each: int, workers: int | None) -> list[list[str]]:
    workers = workers or max(1, gpus // each)
    if workers * each > gpus:
        raise DFlashError(
            f"{workers} workers with {each} GPUs each need more than the {gpus} that are visible; "
            "use fewer workers or a lower --gpus-per-worker"
        )
    return [[f"cuda:{worker * each + n}" for n in range(each)] for worker in range(workers)]
