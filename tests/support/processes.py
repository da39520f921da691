"""Child processes for tests: a quick way to start them, and work for them to do.

A new interpreter takes about five seconds to import torch and the trainer, which is longer than most tests' work.
So tests fork their children from a server that has done the imports and nothing else. They are still real
processes that run the launcher's own `child_main`. This module imports little, since every child imports it.
"""

import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from multiprocessing import forkserver
from multiprocessing.connection import Connection
from pathlib import Path
from unittest import mock

from dflash_shared import processes

BIN = Path(sys.executable).parent
_STDOUT = 1
_STDERR = 2

# What each stage's server imports. They are apart so that training is still tested without transformers.
_PRELOADED = {
    "train": [
        "dflash_train.cli",
        "dflash_train.sweep.runner",
        "torch._dynamo",
        "torch._inductor.compile_fx",
        "torch.distributed.fsdp",
    ],
    "extract": ["dflash_extract.commands.extract", "transformers.models.llama.modeling_llama"],
}


@contextmanager
def forked_children(stage):
    """Within the block, the launcher forks its children from the server of that stage, "train" or "extract"."""
    with mock.patch.object(processes, "_new_process", partial(_forked_child, stage)):
        yield


@contextmanager
def training_command(words, output=os.devnull):
    """Yield a forked process that runs `dflash-train WORDS` and prints to `output`. Its children are forked too."""
    process = _ForkedProcess("train", partial(_run_training_command, words, output), dict(os.environ))
    try:
        yield process
    finally:
        process.kill()
        process.wait()


@contextmanager
def extraction_command(words, output, fault=nullcontext, environment=None):
    """Yield a forked process that runs `dflash-extract WORDS` within the block `fault()`, and prints to `output`."""
    work = partial(_run_extraction_command, words, output, fault)
    process = _ForkedProcess("extract", work, os.environ | (environment or {}))
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def wait_until(condition, process):
    """Poll until the condition holds. The process must not end first."""
    while not condition():
        assert process.poll() is None, "the process ended too early"
        time.sleep(0.005)


class _ForkedProcess:
    """A process that calls `work`, with the part of `subprocess.Popen`'s interface that we use."""

    def __init__(self, stage, work, environment):
        context = multiprocessing.get_context("forkserver")
        self._process = context.Process(target=_call_in, args=(environment, work))
        with mock.patch.object(forkserver, "connect_to_new_process", _server(stage).connect_to_new_process):
            self._process.start()
        self.stdout = None
        self.pid = self._process.pid
        self.kill = self._process.kill
        self.terminate = self._process.terminate

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("a forked process", timeout)
        return self.poll()


@cache
def _server(stage):
    """Return a server of our own. The tokenising pool uses multiprocessing's, and sets what that one imports."""
    if multiprocessing.parent_process():
        # We were forked ourselves, and can reach the same server. It only must not be started again.
        inherited = forkserver._forkserver
        inherited.ensure_running = lambda: None
        return inherited
    import torch

    server = forkserver.ForkServer()
    if not torch.cuda.is_available():  # an import might initialise CUDA, which a forked process could then not use
        server.set_forkserver_preload(_PRELOADED[stage])
    return server


def _call_in(environment, work):
    os.environ.clear()  # the server's is that of the test that happened to start it
    os.environ.update(environment)
    work()


def _forked_child(stage, connection, environment, inherited, detached):
    """Stands in for the launcher's `_new_process`."""
    assert not inherited  # a fork of the server would not have them
    reading_end = None
    if detached:
        reading_end, output = multiprocessing.Pipe(duplex=False)
    else:
        output = Connection(os.dup(_STDERR))  # ours, since it would otherwise inherit the server's
    with output:
        process = _ForkedProcess(stage, partial(_become_child, stage, connection, output, detached), environment)
    process.stdout = reading_end
    return process


def _become_child(stage, connection, output, detached):
    if detached:
        os.setsid()
    _print_to(output.fileno())
    with forked_children(stage):
        processes.child_main(os.dup(connection.fileno()))


def _print_to(descriptor):
    os.dup2(descriptor, _STDOUT)
    os.dup2(descriptor, _STDERR)


def _run_training_command(words, output):
    from dflash_train.cli import app

    _print_to(os.open(output, os.O_WRONLY | os.O_CREAT))
    # The trace for the account would take most of a short run's time, at every restart.
    with forked_children("train"), mock.patch("dflash_train.training.train._check_account"):
        app(words)


def _run_extraction_command(words, output, fault):
    from dflash_extract.cli import app

    _print_to(os.open(output, os.O_WRONLY | os.O_CREAT | os.O_APPEND))
    with forked_children("extract"), fault():
        app(words)


def description_of_ranks(ranks, _device):
    """Return what each rank knows of itself, gathered in the order of the ranks."""

    def describe(_items):
        return [(ranks.rank, thread_count(), os.environ.get("GLOO_SOCKET_IFNAME"))]

    return ranks.share_out(range(ranks.world_size), describe)


def second_worker_dies(ranks, _device):
    """Rank 1's connections close a while before it is gone, as when a process has a GPU to let go of."""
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
    """Return three steps' losses and norms. The graphs are the real ones, without a minute in the C++ compiler."""
    import torch

    from dflash_shared import open_store
    from dflash_train.data.batches import Batches
    from dflash_train.training.step import Trainer

    store = open_store(settings.store)
    batches = Batches(store, settings, ranks)
    with mock.patch.object(torch, "compile", partial(torch.compile, backend="aot_eager")):
        trainer = Trainer(store, settings, device, ranks)
    results = [trainer.step(1, batches(1))]
    with torch.compiler.set_stance("fail_on_recompile"):
        results += [trainer.step(step, batches(step)) for step in (2, 3)]
    return [result.loss for result in results] + [result.grad_norm for result in results]


def start_a_sleeping_child():
    """Start a child that inherits our output, print its process id, and wait for it."""
    with processes.Children() as children:
        child = children.start(partial(time.sleep, 600))
        print(child.process.pid, flush=True)
        children.wait()


def interrupt_self():
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(0.05)
    return "went on"


def thread_count():
    import torch

    return torch.get_num_threads()
