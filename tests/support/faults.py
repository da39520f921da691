"""Training runs that meet a fault at a chosen moment. They are meant for a child process."""

import os
import signal
import time
from unittest import mock

from dflash_train.settings import TrainSettings
from dflash_train.training.step import Trainer
from dflash_train.training.train import Validation, _train_on_rank, train


def _without_estimate():
    return mock.patch("dflash_train.training.train.check_estimate", return_value={"flops_per_block": 0})


def train_until_killed_in_validation(flags, step):
    """Die as when the system runs out of memory, in the validation of that step."""
    real_score = Validation._score

    def score(validation, at):
        if at == step:
            os.kill(os.getpid(), signal.SIGKILL)
        return real_score(validation, at)

    with mock.patch.object(Validation, "_score", score), _without_estimate():
        train(TrainSettings(**flags))


def train_on_rank_with_fault(step, fault, *arguments):
    """A rank's work, in which `fault` is called when that step begins."""
    real_step = Trainer.step

    def faulty_step(trainer, at, rows):
        if at == step:
            fault(trainer.ranks)
        return real_step(trainer, at, rows)

    with mock.patch.object(Trainer, "step", faulty_step), _without_estimate():
        return _train_on_rank(*arguments)


def interrupt_parent(pid, ranks):
    """Press Ctrl-C in the process that started this rank, and wait until it passes that on."""
    arrived = []
    record = signal.getsignal(signal.SIGTERM)
    signal.signal(signal.SIGTERM, lambda *given: arrived.append(record(*given)))
    os.kill(pid, signal.SIGINT)
    while not arrived:
        time.sleep(0.01)
