"""Faults for one of extraction's workers. Each is a block within which its process runs the command."""

import os
import signal
import threading
import time
from contextlib import contextmanager
from unittest import mock

from dflash_extract.commands import extract
from dflash_extract.engines.transformers.runner import TransformersRunner
from dflash_extract.write.shards import ShardMaker


@contextmanager
def before(owner, name, action):
    """Call `action` before each call of `owner.name`."""
    original = getattr(owner, name)

    def preceded(*arguments, **options):
        action()
        return original(*arguments, **options)

    with mock.patch.object(owner, name, preceded):
        yield


def starts_after(file):
    """Take no shard until the file exists. To the others, this is a slow load."""

    def wait():
        file.with_name("joined").touch()
        while not file.exists():
            time.sleep(0.01)

    return before(extract.ShardQueue, "write_shards", wait)


def strikes(action, mark):
    """Call `action` on the first shard that any worker with this fault takes."""

    def strike():
        while not mark.with_name("joined").exists():  # a rank 0 that stopped sooner would never let the other in
            time.sleep(0.01)
        if not mark.exists():
            mark.write_text(str(os.getpid()))
            action()

    return before(ShardMaker, "compute", strike)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def stop():
    os.kill(os.getpid(), signal.SIGSTOP)


def hang():
    threading.Event().wait()


def local_worker_with(fault, *arguments):
    """Stands in for the function that the command's own workers run."""
    with fault():
        extract._run_local_worker(*arguments)


@contextmanager
def compiles_for(seconds):
    """Pass for a compiled target, whose first batch is slow."""
    pauses = iter([seconds])
    always_true = property(lambda _: True, lambda *_: None)
    with (
        before(ShardMaker, "compute", lambda: time.sleep(next(pauses, 0))),
        mock.patch.object(TransformersRunner, "is_compiled", always_true, create=True),
        mock.patch("torch.compile", lambda function, **_: function),
    ):
        yield
