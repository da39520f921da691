"""Work for training's ranks in which one of them stalls. As a program, it is one rank under torchrun."""

import os
import signal
import sys
import threading
import time
from functools import partial
from unittest import mock

import torch

from dflash_shared.storage import outage
from dflash_train.runtime.launch import launch
from dflash_train.runtime.signals import stop_requests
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


def stop_self_and_signal_the_other(_culprit, _fault, ranks, _device):
    """Rank 1 stops, and rank 0 gets SIGTERM once it waits for that one in a collective."""
    with mock.patch("dflash_train.runtime.stalls._STOP_SECONDS", 1.5), stop_requests(ranks.progress.ask_to_stop):
        ranks.all_reduce(torch.ones(1))
        ranks.progress.step_taken()
        time.sleep(2.5)  # for both to report that
        if ranks.rank == 1:
            stop_self(ranks)
        threading.Timer(1, os.kill, [os.getpid(), signal.SIGTERM]).start()
        ranks.all_reduce(torch.ones(1))


if __name__ == "__main__":
    os.environ["TORCHELASTIC_RESTART_COUNT"] = os.environ["RANK"]  # nodes need not agree on it
    launch_steps(1, stop_self, globals()[sys.argv[2]], stall_seconds=float(sys.argv[1]))
