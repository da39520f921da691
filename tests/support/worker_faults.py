"""Faults for one of extraction's workers. Each is a block within which its process runs the command."""

import os
import signal
import threading
import time
from contextlib import contextmanager, nullcontext
from unittest import mock

from dflash_extract.target.forward import Target
from dflash_extract.workers import roles, stalls, team
from dflash_extract.workers.claims import Claim
from dflash_extract.workers.shards import ShardMaker


def wait_for(file):
    while not file.exists():
        time.sleep(0.01)


@contextmanager
def before(owner, name, action):
    """Call `action` before each call of `owner.name`."""
    original = getattr(owner, name)

    def preceded(*arguments, **options):
        action()
        return original(*arguments, **options)

    with mock.patch.object(owner, name, preceded):
        yield


@contextmanager
def impatient():
    with mock.patch.object(team, "LAST_CHANCE_SECONDS", 0.5), mock.patch.object(stalls, "LAST_CHANCE_SECONDS", 0.5):
        yield


@contextmanager
def starts_after(file, patient=False):
    """Claim no shard until the file exists. To the others, this is a slow load."""

    def wait():
        file.with_name("joined").touch()
        wait_for(file)

    with nullcontext() if patient else impatient(), before(roles, "ShardMaker", wait):
        yield


@contextmanager
def hangs_in_the_device(mark):
    def hang():
        mark.touch()
        threading.Event().wait()

    with impatient(), before(ShardMaker, "compute", hang):
        yield


@contextmanager
def compiles_for(seconds):
    """Pass for a compiled target, whose first batch is slow."""
    pauses = iter([seconds])
    always_true = property(lambda _: True, lambda *_: None)
    with (
        before(ShardMaker, "compute", lambda: time.sleep(next(pauses, 0))),
        mock.patch.object(Target, "is_compiled", always_true, create=True),
        mock.patch("torch.compile", lambda function, **_: function),
    ):
        yield


@contextmanager
def stops_as_it_writes(mark):
    """Compute other states than the rest, as another GPU would, and stop just after finding that a claim stands."""
    forward = Target.forward
    require = Claim.require
    first = threading.Lock()

    def other_states(target, *arguments):
        states = forward(target, *arguments)
        if not mark.exists():
            states.hidden.add_(1)
        return states

    def require_and_stop(claim):
        require(claim)
        with first:
            if not mark.exists():
                mark.touch()
                os.kill(os.getpid(), signal.SIGSTOP)

    def before_a_shard():
        wait_for(mark.with_name("joined"))  # a leader that stopped sooner would never let the other in
        if Target.forward is other_states:  # just one shard is to have other states
            wait_for(mark)
        Target.forward = other_states  # only now, since the plan's statistics must stay the same

    with before(ShardMaker, "compute", before_a_shard), mock.patch.object(Claim, "require", require_and_stop):
        yield
