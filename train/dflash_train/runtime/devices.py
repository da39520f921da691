"""How many ranks a run has on this machine, the device that each of them takes, and the dtype of its matmuls."""

import math
import re
from collections.abc import Callable

import torch

from dflash_shared.devices import pick_device
from dflash_shared.errors import DFlashError
from dflash_shared.terminal import note
from dflash_train.settings import TrainSettings

ANY_GPU = ("auto", "cuda")  # the values of --device that leave it to us which GPUs to use


def worker_count(settings: TrainSettings, rows_per_step: Callable[[], int]) -> int:
    """Return how many ranks to start without torchrun. `rows_per_step` may open the store, so it is called last."""
    if settings.workers:
        return settings.workers
    if not _takes_gpus(settings):
        return 1
    gpus = torch.cuda.device_count()
    if settings.fsdp:
        return gpus  # every further GPU lowers the memory that each one needs

    # A step lasts as many microbatches as its busiest rank has. Take the fewest ranks that need no extra one.
    rows = rows_per_step()
    microbatches = math.ceil(rows / gpus)
    workers = math.ceil(rows / microbatches)
    if workers < gpus:
        note(f"using {workers} of {gpus} GPUs; a --rows-per-step that is a multiple of {gpus} uses all")
    return workers


def take_device(settings: TrainSettings, local_rank: int) -> torch.device:
    """Return the device of this rank. A GPU also becomes the process's current one."""
    name = settings.device
    if _takes_gpus(settings):
        gpus = torch.cuda.device_count()
        if local_rank >= gpus:
            raise DFlashError(f"there are more processes than the {gpus} visible GPUs; start fewer")
        name = f"cuda:{local_rank}"
    device = pick_device(name)
    if local_rank > 0:
        _require_room_for_several(settings, device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def planned_device(settings: TrainSettings, workers: int) -> torch.device:
    """Return the device that a dry run plans for. A GPU that --device names need not be present."""
    names_a_gpu = re.fullmatch(r"cuda(:\d+)?", settings.device)
    device = torch.device("cuda") if names_a_gpu else pick_device(settings.device)
    if workers > 1:
        _require_room_for_several(settings, device)
    return device


def _takes_gpus(settings: TrainSettings) -> bool:
    return settings.device in ANY_GPU and torch.cuda.is_available()


def _require_room_for_several(settings: TrainSettings, device: torch.device) -> None:
    """Ranks can share the CPU or have a GPU each, but they cannot share any other device."""
    has_a_gpu_each = device.type == "cuda" and settings.device in ANY_GPU
    if device.type != "cpu" and not has_a_gpu_each:
        raise DFlashError(f"several processes cannot share --device {settings.device}; use cpu, or cuda for a GPU each")


def compute_dtype(device: torch.device, precision: str = "auto") -> torch.dtype:
    """Return the dtype that --precision means on this device. With float8, it is that of all other matmuls.

    The default is bfloat16 on a GPU and float32 elsewhere. Weights are always float32.
    """
    if precision == "float8":
        return torch.bfloat16
    if precision != "auto":
        return getattr(torch, precision)
    if device.type != "cuda":
        return torch.float32
    is_absent = not torch.cuda.is_available()  # a dry run may plan for a GPU elsewhere
    return torch.bfloat16 if is_absent or torch.cuda.is_bf16_supported(including_emulation=False) else torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Return a context in which matmuls run in `dtype`. For float32 it turns autocast off."""
    return torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16)
