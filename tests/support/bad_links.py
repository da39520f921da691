"""Ranks whose link hangs or delivers wrong values. Run as a program, it is `dflash-train` with a link that hangs."""

import os
import threading
import time
from unittest import mock

import torch.distributed as dist

from dflash_train.runtime import launch


def _hangs(*_):
    threading.Event().wait()


def _corrupts(collective):
    def corrupted(output, *arguments):
        collective(output, *arguments)
        output[-1][-1] += 1
        time.sleep(0.5)  # the rank that sees the fault is late, and the others must not begin in the meantime

    return corrupted


def run_rank(fault, name, *arguments):
    """Stands in for the launcher's own. Only rank 1 has the fault, in the collective of that name."""
    if os.environ["RANK"] == "1":
        setattr(dist, name, _hangs if fault == "hangs" else _corrupts(getattr(dist, name)))
    with mock.patch.object(launch, "PROBE_SECONDS", 2):
        return launch._run_rank(*arguments)


if __name__ == "__main__":
    from dflash_train.cli import app

    launch.PROBE_SECONDS = 2
    dist.all_reduce = _hangs
    app()
