"""The rate of each collective between this machine's GPUs, after the probe that a run begins with.

    python tests/bench/links.py

Give the slowest rate to `trace_step.py --link`, to see what it means for the recipe. With DFLASH_REHEARSE set, two CPU
processes stand in.
"""

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

sys.path.insert(0, str(Path(__file__).parent.parent))

from dflash_shared import DFlashError
from dflash_train.runtime.launch import launch
from dflash_train.settings import TrainSettings

REPEATS = 5


def rates(ranks, device):
    """GB/s into each worker, for a buffer of about one of the recipe's layers."""
    size = (320_000_000 if device.type == "cuda" else 1_000_000) // ranks.world_size
    whole, other = torch.zeros(2, ranks.world_size * size, dtype=torch.bfloat16, device=device)
    collectives = {
        "all_gather": lambda: dist.all_gather_into_tensor(whole, other[:size]),
        "reduce_scatter": lambda: dist.reduce_scatter_tensor(other[:size], whole),
        "all_to_all": lambda: dist.all_to_all_single(other, whole),
    }
    figures = {}
    for name, collective in collectives.items():
        seconds = []
        for _ in range(REPEATS):
            began = time.perf_counter()
            collective()
            whole[0].item()  # waits for the device
            seconds.append(time.perf_counter() - began)
        figures[name] = round(whole.nbytes * (1 - 1 / ranks.world_size) / min(seconds) / 1e9, 2)
    return figures


def main():
    from bench.links import rates  # the workers import it by this name

    gpus = torch.cuda.device_count()
    workers = 2 if os.environ.get("DFLASH_REHEARSE") else gpus
    peers = [torch.cuda.can_device_access_peer(0, other) for other in range(1, gpus)]
    print(json.dumps({"gpus": gpus, "peer_access_from_gpu_0": peers}), flush=True)
    if workers > 1:
        try:
            figures = launch(TrainSettings(store="unused", out="unused", workers=workers), lambda: workers, rates)
        except DFlashError as error:
            sys.exit(f"error: {error}")
        print(json.dumps({"gb_per_second": figures}))


if __name__ == "__main__":
    main()
