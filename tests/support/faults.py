"""Training runs that meet a fault at a chosen moment. They are meant for a child process."""

import os
import signal
from unittest import mock

from dflash_train.settings import TrainSettings
from dflash_train.training.train import train
from dflash_train.training.validation import Validation


def train_until_killed_in_validation(flags, step):
    """Die as when the system runs out of memory, in the validation of that step."""
    real_score = Validation._score

    def score(validation, at):
        if at == step:
            os.kill(os.getpid(), signal.SIGKILL)
        return real_score(validation, at)

    with mock.patch.object(Validation, "_score", score), mock.patch("dflash_train.training.train._check_account"):
        train(TrainSettings(**flags))
