"""Child processes for tests, and work for them to do. This module imports little, since every child imports it."""

import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, nullcontext
from functools import partial
from importlib import import_module
from pathlib import Path
from unittest import mock

from dflash_shared.processes import Task

BIN = Path(sys.executable).parent


@contextmanager
def running(work, output=os.devnull, environment=None):
    """Yield a new process that calls `work()` and prints to `output`."""
    program = [sys.executable, "-P", "-c", "import pickle, sys; pickle.load(sys.stdin.buffer)()"]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | (environment or {})
    with open(output, "ab") as log:
        process = subprocess.Popen(program, env=variables, stdin=subprocess.PIPE, stdout=log, stderr=log)
    with process:
        with process.stdin:
            pickle.dump(work, process.stdin)
        try:
            yield process
        finally:
            process.kill()


def exit_status(work):
    with running(work) as process:
        return process.wait()


def training_command(words, output=os.devnull):
    return running(partial(_run_command, "dflash_train", words, nullcontext), output)


def extraction_command(words, output, fault=nullcontext, environment=None):
    """Run `dflash-extract WORDS` within the block `fault()`."""
    return running(partial(_run_command, "dflash_extract", words, fault), output, environment)


def _run_command(package, words, fault):
    with fault():
        import_module(f"{package}.cli").app(words)


def wait_until(condition, process):
    """Poll until the condition holds. The process must not end first."""
    while not condition():
        assert process.poll() is None, "the process ended too early"
        time.sleep(0.005)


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


def steps_with_fixed_candidates(*arguments):
    """Rounding can change LiLiCorr's candidates at a near-tie. Here they are the label and the ids that follow it."""
    import torch

    from dflash_train.loss import losses

    real = losses._predict

    def with_fixed_candidates(slots, lm_head):
        *others, candidates = real(slots, lm_head)
        following = torch.arange(candidates.shape[1]).roll(1)
        return *others, (slots.labels[:, None] + following) % len(lm_head.weight)

    with mock.patch.object(losses, "_predict", with_fixed_candidates):
        return steps_with_no_recompilation(*arguments)


def start_a_sleeping_child():
    """Start a child, print its process id, and wait for it."""
    with Task(partial(time.sleep, 600), {}) as task, task.start() as child:
        print(child.pid, flush=True)
        child.wait()


def fail_in_the_first_attempts(count, fault):
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    if os.environ["RANK"] == "1" and attempt < count:
        fault()
    if attempt < count:
        time.sleep(600)
    return f"attempt {attempt}" if os.environ["RANK"] == "0" else None


def die_at_sigterm(ready):
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGKILL))
    ready.touch()
    time.sleep(600)


def return_and_never_exit():
    threading.Thread(target=time.sleep, args=[600]).start()
    return "done"


def thread_count():
    import torch

    return torch.get_num_threads()
