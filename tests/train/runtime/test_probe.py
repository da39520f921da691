"""A link that hangs or corrupts ends the job at start-up, with the fix."""

import os
import subprocess
import sys
from functools import partial

import pytest

from dflash_train.runtime import launch
from support import bad_links
from support.helpers import arguments, train
from support.processes import BIN
from support.s3 import free_ports

pytestmark = pytest.mark.slow

FLAGS = {"device": "cpu", "stall_seconds": 24}


@pytest.mark.parametrize(
    ("fault", "collective", "words"),
    [
        ("hangs", "all_reduce", "did not finish in 2 s"),
        ("hangs", "reduce_scatter", "did not finish in 2 s"),
        ("corrupts", "all_gather", "gave wrong values"),
        ("corrupts", "all_to_all_single", "gave wrong values"),
    ],
)
def test_a_bad_link_is_found_before_anything_is_written(fault, collective, words, store, tmp_path, monkeypatch):
    monkeypatch.setattr(launch, "_run_rank", partial(bad_links.run_rank, fault, collective))
    error = train.refusal("run", store=store.path, out=tmp_path / "r", workers=2, **FLAGS)
    assert words in error and "GLOO_SOCKET_IFNAME" in error
    assert not (tmp_path / "r").exists()


def test_under_torchrun_the_ranks_exit_although_a_collective_hangs(store, tmp_path):
    (port,) = free_ports(1)
    torchrun = arguments(BIN / "torchrun", nproc_per_node=2, no_python=True, master_addr="127.0.0.1", master_port=port)
    command = torchrun + arguments(
        sys.executable, "-P", bad_links.__file__, "run", store=store.path, out=tmp_path, **FLAGS
    )
    ended = subprocess.run(command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, capture_output=True, text=True)
    assert ended.returncode == 1
    assert "error: the workers' first collectives did not finish in 2 s" in ended.stderr
