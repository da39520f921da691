"""A rank that is stopped or stuck is named, and the job restarts or ends. One that is slow for a reason is not."""

import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from functools import partial

import psutil
import pytest

from dflash_shared import DFlashError
from dflash_train.run import checkpoints
from support import stalling
from support.helpers import SMALL_DRAFTER, arguments, results, train
from support.processes import BIN, running, training_command, wait_until
from support.s3 import free_ports
from support.stalling import launch_steps
from support.torchrun import torchrun

pytestmark = pytest.mark.slow

STALL_SECONDS = 3
PATIENCE = 300  # seconds after which a test gives up
NO_INTERFACE = (
    "NCCL error in: /pytorch/torch/csrc/distributed/c10d/NCCLUtils.cpp:77, internal error, NCCL version 2.26.2\n"
    "ncclInternalError: Internal check failed.\nLast error:\nBootstrap : no socket interface found"
)


@pytest.mark.parametrize(("culprit", "fault"), [(1, stalling.stop_self), (0, stalling.hang), (2, stalling.hang)])
def test_the_rank_that_the_others_wait_for_is_named_alone_and_the_job_restarts(culprit, fault, capfd):
    assert launch_steps(culprit, fault, workers=3, stall_seconds=STALL_SECONDS) == "finished"
    told = rf"warning: worker {culprit} \(process (\d+) on [^)]*\) made no progress while training; restarting .*\n"
    named = re.fullmatch(told, capfd.readouterr().err)
    assert named and not psutil.pid_exists(int(named[1]))


def test_slow_work_and_an_outage_are_no_stall(capfd):
    pause = partial(stalling.pause, 1.5 * STALL_SECONDS)
    slow_steps = partial(stalling.steps, is_slow=True)
    assert launch_steps(1, pause, slow_steps, workers=2, stall_seconds=STALL_SECONDS) == "finished"
    assert "restarting" not in capfd.readouterr().err
    with running(partial(launch_steps, 0, partial(stalling.wait_out_an_outage, 2), stall_seconds=1)) as process:
        assert process.wait() == 0


def test_a_stuck_process_that_trains_alone_ends_itself(tmp_path):
    with running(partial(launch_steps, 0, stalling.hang, stall_seconds=1), tmp_path / "log") as process:
        assert process.wait(PATIENCE) == 1
    assert (tmp_path / "log").read_text().startswith(f"error: worker 0 (process {process.pid} ")


def test_nccls_message_is_kept_and_no_worker_is_blamed_for_an_error_that_all_have(monkeypatch):
    monkeypatch.setattr("dflash_shared.elastic.MAX_RESTARTS", 0)
    with pytest.raises(DFlashError, match=r"^a collective failed .*NCCL_SOCKET_IFNAME") as raised:
        launch_steps("all", partial(stalling.nccl_fails, NO_INTERFACE), workers=2)
    assert NO_INTERFACE.replace("\n", " ") in str(raised.value)


def test_nccls_lack_of_memory_blames_no_worker_and_causes_no_restart(capfd):
    text = "NCCL error: unhandled cuda error\nLast error:\nCuda failure 2 'out of memory'"
    with pytest.raises(DFlashError, match=r"^the device ran out of memory"):
        launch_steps(1, partial(stalling.nccl_fails, text), workers=2)
    assert "restarting" not in capfd.readouterr().err


def test_a_wrong_interface_is_named_and_causes_no_restart(monkeypatch, capfd):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "missing0")
    with pytest.raises(DFlashError, match=r"^the workers could not connect \(.*missing0.*\); check that GLOO_SOCKET"):
        launch_steps(None, None, workers=2)
    assert "restarting" not in capfd.readouterr().err


def test_a_run_whose_worker_is_killed_finishes_by_itself_with_the_same_weights(store, tmp_path):
    flags = SMALL_DRAFTER | {"store": store.path, "steps": 60, "checkpoint_every": 5, "eval_every": 0}
    flags |= {"workers": 2, "rows_per_step": 2, "device": "cpu"}
    train("run", out=tmp_path / "unbroken", **flags)
    with training_command(arguments("run", out=tmp_path / "r", **flags), tmp_path / "log") as process:
        wait_until(lambda: any(tmp_path.glob("r/checkpoints/step-*")), process)
        victim = psutil.Process(process.pid).children()[-1]
        victim.kill()
        assert process.wait(PATIENCE) == 0
    assert re.search(rf"warning: .*\(process {victim.pid} .*restarting", (tmp_path / "log").read_text())
    assert results(tmp_path / "r") == results(tmp_path / "unbroken")


def test_sigterm_wakes_a_stopped_rank_and_the_step_is_saved(store, tmp_path):
    run = tmp_path / "r"
    flags = SMALL_DRAFTER | {"store": store.path, "steps": 10**5, "workers": 2, "rows_per_step": 2, "device": "cpu"}
    with training_command(arguments("run", out=run, **flags), output=tmp_path / "notes.txt") as process:
        wait_until(lambda: has_taken_a_step(run), process)
        psutil.Process(process.pid).children()[0].suspend()
        process.terminate()
        assert process.wait(timeout=PATIENCE) == 128 + signal.SIGTERM
    assert "saved; the same command" in (tmp_path / "notes.txt").read_text()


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


def test_under_torchrun_a_stopped_rank_is_named(tmp_path):
    with two_nodes([sys.executable, "-P", stalling.__file__, str(STALL_SECONDS), "stop_self"], tmp_path) as nodes:
        assert nodes[0].wait(PATIENCE) != 0
    assert "error: worker 1 (process" in (tmp_path / "node0.txt").read_text()


def test_torchruns_own_restart_finishes_a_job_whose_rank_hung():
    *launcher, last = torchrun(free_ports(1)[0], processes=2)
    command = [*launcher, "--max-restarts", "1", last, sys.executable, "-P", stalling.__file__, "3", "hang"]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode == 0 and "finished" in ended.stdout
    assert "error: worker 1 (process" in ended.stderr


def test_sigterm_to_every_process_of_two_nodes_as_slurm_sends_it_saves_the_step(store, tmp_path):
    run = tmp_path / "r"
    flags = SMALL_DRAFTER | {"store": store.path, "steps": 10**5, "rows_per_step": 2, "device": "cpu", "fsdp": True}
    with two_nodes(arguments(BIN / "dflash-train", "run", out=run, **flags), tmp_path) as nodes:
        wait_until(lambda: has_taken_a_step(run), nodes[0])
        for node in nodes:
            for process in [*node.children(recursive=True), node]:
                process.terminate()
        assert all(node.wait(PATIENCE) != 0 for node in nodes)  # by which the job's script knows to requeue it
    step = checkpoints.latest_intact(run, weights_only=False)
    assert f"step {step:,} saved" in (tmp_path / "node0.txt").read_text()
