"""Work for training's ranks in which one of them stalls. As a program, it is one rank under torchrun."""

import os
import signal
import sys
import time
from functools import partial
from unittest import mock

import torch

from dflash_shared.storage import outage
from dflash_train.runtime.launch import launch
from dflash_train.settings import TrainSettings


def stop_self(_ranks):
    os.kill(os.getpid(), signal.SIGSTOP)


def hang(_ranks):
    time.sleep(600)


def hang_after_sigterm_to(pid, _ranks):
    os.kill(pid, signal.SIGTERM)
    time.sleep(600)


def pause_in_each_excused_way(seconds, ranks):
    with ranks.progress.slow("validating"):
        time.sleep(seconds)
    with mock.patch.object(outage, "is_waiting", return_value=True):
        time.sleep(seconds)


def steps(culprit, fault, ranks, _device):
    """Take three steps, each of one collective. One rank calls `fault` before its last."""
    signal.signal(signal.SIGTERM, lambda *_: None)  # as in training, where a signal is only noted
    for step in range(3):
        if step == 2 and ranks.rank == culprit:
            fault(ranks)
        ranks.all_reduce(torch.ones(1))
        ranks.progress.step_taken()
    return "finished"


def launch_steps(culprit, fault, work=steps, **flags):
    settings = TrainSettings(store="unused", out="unused", device="cpu", **flags)
    return launch(settings, lambda: 8, partial(work, culprit, fault))


def steps_with_a_short_wait_after_a_signal(*arguments):
    with mock.patch("dflash_train.runtime.stalls._STOP_SECONDS", 0.5):
        return steps(*arguments)


if __name__ == "__main__":
    launch_steps(1, stop_self, stall_seconds=float(sys.argv[1]))
