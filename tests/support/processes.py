"""For child processes of tests. It imports little, so that they start quickly."""

import os
import signal
import socket
import sys
import time
from functools import partial
from pathlib import Path
from unittest import mock

BIN = Path(sys.executable).parent


def run_command(words):
    from dflash_train.cli import app

    app(words)


def second_worker_dies(ranks, _):
    """Its connections close a while before it is gone, as when a process has a GPU to let go of."""
    import psutil

    ranks.share_out([0, 1], list)  # both have joined
    if ranks.rank == 1:
        for connection in psutil.Process().net_connections():
            if connection.raddr:
                socket.socket(fileno=os.dup(connection.fd)).shutdown(socket.SHUT_RDWR)
        time.sleep(1)
        os.kill(os.getpid(), signal.SIGKILL)
    ranks.share_out([0, 1], list)


def steps_with_no_recompilation(settings, ranks, device):
    """Three steps' losses and norms. The graphs are the real ones, without a minute in the C++ compiler."""
    import torch

    from dflash_shared import open_store
    from dflash_train.data.batches import Batches
    from dflash_train.training.step import Trainer

    store = open_store(settings.store)
    with mock.patch.object(torch, "compile", partial(torch.compile, backend="aot_eager")):
        trainer, batches = Trainer(store, settings, device, ranks), Batches(store, settings, ranks)
    results = [trainer.step(1, batches(1))]
    with torch.compiler.set_stance("fail_on_recompile"):
        results += [trainer.step(step, batches(step)) for step in (2, 3)]
    return [figure for each in results for figure in (each.loss, each.grad_norm)]
