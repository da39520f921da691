"""Work for training's ranks in which one of them stalls. As a program, it is one rank under torchrun."""

import os
import signal
import sys
import time
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist

from dflash_shared import DFlashError
from dflash_shared.storage import retry
from dflash_train.runtime.launch import launch
from dflash_train.settings import TrainSettings


def stop_self(_ranks):
    os.kill(os.getpid(), signal.SIGSTOP)


def hang(_ranks):
    time.sleep(600)


def pause(seconds, _ranks):
    time.sleep(seconds)


def wait_out_an_outage(seconds, _ranks):
    with mock.patch.object(retry, "is_waiting", return_value=True):
        time.sleep(seconds)


def nccl_fails(text, _ranks):
    raise dist.DistBackendError(text)


def steps(culprit, fault, ranks, _device, is_slow=False):
    """Take three steps, each of one collective. In the first attempt, one rank calls `fault` before its last."""
    for step in range(3):
        if step == 2 and is_slow:
            ranks.expect_slow("validating")
        if step == 2 and culprit in (ranks.rank, "all") and os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0":
            fault(ranks)
        ranks.all_reduce(torch.ones(1))
        ranks.step_done()
    return "finished"


def launch_steps(culprit, fault, work=steps, **flags):
    settings = TrainSettings(store="unused", out="unused", device="cpu", **flags)
    return launch(settings, lambda: 8, partial(work, culprit, fault))


if __name__ == "__main__":
    try:
        print(launch_steps(1, globals()[sys.argv[2]], stall_seconds=float(sys.argv[1])))
    except DFlashError as error:
        sys.exit(f"error: {error}")
