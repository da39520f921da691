"""Ranks whose link hangs or delivers wrong values. Run as a program, it is `dflash-train` with a link that hangs."""

import threading
import time
from unittest import mock

import torch.distributed as dist

from dflash_train.runtime import launch, probe


def _hangs(*_):
    threading.Event().wait()


def _corrupts(collective):
    def corrupted(output, *arguments):
        collective(output, *arguments)
        output[-1][-1] += 1

    return corrupted


def _late(check):
    """The rank that sees the fault is slow to say so, and the others must not begin in the meantime."""

    def late(device):
        is_right = check(device)
        time.sleep(1)
        return is_right

    return late


def work_as_child(fault, name, *arguments):
    """Stands in for the launcher's own. Only rank 1 has the fault, in the collective of that name."""
    broken = _hangs if fault == "hangs" else _corrupts(getattr(dist, name))
    if arguments[0].rank == 1:
        setattr(dist, name, broken)
        probe._collectives_are_right = _late(probe._collectives_are_right)
    with mock.patch.object(launch, "PROBE_SECONDS", 2):
        return launch._work_as_child(*arguments)


if __name__ == "__main__":
    from dflash_train.cli import app

    launch.PROBE_SECONDS = 2
    dist.all_reduce = _hangs
    app()
