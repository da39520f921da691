"""A rank that is stopped or stuck ends the job, and is named. One that is slow for a reason does not."""

import os
import re
import signal
import sys
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import psutil
import pytest

from dflash_shared import DFlashError
from dflash_shared.processes import Children
from dflash_train.formats import checkpoints
from dflash_train.runtime.stalls import Status, find_stall
from support import stalling
from support.helpers import SMALL_DRAFTER, arguments
from support.processes import BIN, forked_children, training_command, wait_until
from support.s3 import free_ports
from support.stalling import launch_steps
from support.torchrun import torchrun

STALL_SECONDS = 3
PATIENCE = 300  # seconds after which a test gives up


@pytest.fixture(autouse=True)
def forked():
    with forked_children("train"):
        yield


@pytest.mark.parametrize(
    ("culprit", "fault", "told"),
    [
        (1, stalling.stop_self, "gave no sign of life for --stall-seconds 3"),
        (0, stalling.hang, "made no progress for .* while training; .* --stall-seconds 3"),
        (2, stalling.hang, "made no progress for .* while training; .* --stall-seconds 3"),
    ],
)
def test_the_rank_that_the_others_wait_for_is_named_alone(culprit, fault, told):
    with pytest.raises(DFlashError, match=rf"^worker {culprit} \(process \d+ on [^)]*\) {told}") as raised:
        launch_steps(culprit, fault, workers=3, stall_seconds=STALL_SECONDS)
    assert not psutil.pid_exists(int(str(raised.value).split()[3]))


def test_slow_work_and_an_outage_are_no_stall():
    pause = partial(stalling.pause_in_each_excused_way, 1.5 * STALL_SECONDS)
    assert launch_steps(1, pause, workers=2, stall_seconds=STALL_SECONDS) == "finished"


def test_sigterm_ends_a_job_with_a_stuck_rank_long_before_the_stall_limit():
    fault = partial(stalling.hang_after_sigterm_to, os.getpid())
    with pytest.raises(DFlashError, match=r"^worker 1 .* stopped without saving"):
        launch_steps(1, fault, stalling.steps_with_a_short_wait_after_a_signal, workers=2)


def test_a_stuck_process_that_trains_alone_ends_itself():
    with Children() as children:
        work = partial(launch_steps, 0, stalling.hang, stall_seconds=1)
        child = children.start(work, on_line=lambda _: None)
        children.wait(PATIENCE)
    assert child.status == 1
    assert child.last_line.startswith("error: worker 0 (process")


def test_sigterm_wakes_a_stopped_rank_and_the_step_is_saved(store, tmp_path):
    run = tmp_path / "r"
    flags = SMALL_DRAFTER | {"store": store.path, "steps": 10**5, "workers": 2, "rows_per_step": 2, "device": "cpu"}
    with training_command(arguments("run", out=run, **flags), output=tmp_path / "notes.txt") as process:
        wait_until(lambda: has_taken_a_step(run), process)
        # The ranks are forked from a server, so the one that holds the run's lock is found by that.
        (leader,) = [
            other
            for other in psutil.Process().children(recursive=True)
            if other.is_running() and any(file.path == str(run / ".lock") for file in open_files(other))
        ]
        leader.suspend()
        process.terminate()
        assert process.wait(timeout=PATIENCE) == 128 + signal.SIGTERM
    assert "saved; the same command again continues" in (tmp_path / "notes.txt").read_text()


def open_files(process):
    try:
        return process.open_files()
    except psutil.Error:
        return []


def has_taken_a_step(run):
    return (run / "metrics.jsonl").exists() and (run / "metrics.jsonl").read_text()


@contextmanager
def two_nodes(command, folder):
    """Yield two torchruns of one rank each. Their notes go to node0.txt and node1.txt in the folder."""
    (port,) = free_ports(1)
    nodes = []
    try:
        for node in range(2):
            with (folder / f"node{node}.txt").open("w") as log:
                nodes.append(psutil.Popen(torchrun(port, nodes=2, node=node) + command, stderr=log))
        yield nodes
    finally:
        for node in nodes:
            if node.is_running():
                for process in [*node.children(recursive=True), node]:
                    process.kill()


def test_under_torchrun_a_stopped_rank_is_named_and_both_nodes_end(tmp_path):
    with two_nodes([sys.executable, "-P", stalling.__file__, str(STALL_SECONDS), "steps"], tmp_path) as nodes:
        assert all(node.wait(PATIENCE) != 0 for node in nodes)
    for node in range(2):
        assert "error: worker 1 (process" in (tmp_path / f"node{node}.txt").read_text()


def test_under_torchrun_sigterm_ends_a_rank_that_waits_for_a_stopped_one(tmp_path):
    command = [sys.executable, "-P", stalling.__file__, "600", "stop_self_and_signal_the_other"]
    with two_nodes(command, tmp_path) as nodes:
        assert nodes[0].wait(100) != 0
    # Whether it is called silent or stuck depends on how many beats it has missed by then. The next test has both.
    assert re.search(
        r"error: worker 1 \([^)]*\) (gave|made) no .* without saving", (tmp_path / "node0.txt").read_text()
    )


@pytest.mark.parametrize(
    ("quiet_seconds", "holds_up_stop", "told"),
    [(21, False, "gave no sign of life for 21 s"), (1, True, "made no progress for 30 s while training")],
)
def test_after_a_signal_the_rank_that_holds_up_the_stop_is_named(quiet_seconds, holds_up_stop, told):
    waiting = Status("training", 30, is_overdue=False, holds_up_stop=True, is_asked_to_stop=True, collectives=2)
    culprit = waiting._replace(holds_up_stop=holds_up_stop, is_asked_to_stop=False, collectives=1)
    beats = SimpleNamespace(
        silent=list,
        status_of=[waiting, culprit].__getitem__,
        quiet_seconds=[0, quiet_seconds].__getitem__,
        name_of="worker {}".format,
    )
    assert find_stall(beats, 2, 600).startswith(f"worker 1 {told}; the run is stopped without saving")


def test_sigterm_to_every_process_of_two_nodes_as_slurm_sends_it_saves_the_step(store, tmp_path):
    run = tmp_path / "r"
    flags = SMALL_DRAFTER | {"store": store.path, "steps": 10**5, "rows_per_step": 2, "device": "cpu", "fsdp": True}
    with two_nodes(arguments(BIN / "dflash-train", "run", out=run, **flags), tmp_path) as nodes:
        wait_until(lambda: has_taken_a_step(run), nodes[0])
        for node in nodes:
            for process in [*node.children(recursive=True), node]:
                process.terminate()
        assert all(node.wait(PATIENCE) != 0 for node in nodes)  # by which the job's script knows to requeue it
    step = checkpoints.latest_whole(run, weights_only=False)
    assert f"step {step:,} saved" in (tmp_path / "node0.txt").read_text()
