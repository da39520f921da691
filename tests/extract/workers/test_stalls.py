"""Workers that stop, hang or are slow, as real processes that share a board the way torchrun's do."""

import signal
import socket
import time
from contextlib import ExitStack
from functools import partial

import pytest
import torch.distributed as dist

from dflash_shared.processes import Children
from support import worker_faults as faults
from support.helpers import arguments, extract, snapshot
from support.processes import extraction_command, forked_children, wait_until

STALL_SECONDS = 2


@pytest.fixture
def flags(store_flags, tmp_path):
    return store_flags | {"store": tmp_path / "s", "final_hidden": True, "stall_seconds": STALL_SECONDS}


@pytest.fixture
def start(flags, tmp_path):
    """Start a worker for each of the given faults, by rank. This process hosts the board, as torchrun's agent would."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    board = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(board.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}

    def start_workers(*by_rank):
        workers = []
        for rank, fault in enumerate(by_rank):
            own = {"RANK": str(rank), "WORLD_SIZE": str(len(by_rank))}
            command = extraction_command(arguments("run", **flags), tmp_path / "log", fault, shared | own)
            workers.append(running.enter_context(command))
        return workers

    with ExitStack() as running:
        yield start_workers


def one_faulty(rank, fault, tmp_path):
    """The faults of two workers. The sound one starts once the other's fault has struck."""
    both = [partial(faults.starts_after, tmp_path / "struck")] * 2
    both[rank] = partial(fault, tmp_path / "struck")
    return both


def committed(store):
    return len(list(store.glob("commits/*-*.json")))


@pytest.mark.parametrize("rank", [0, 1])
def test_a_stopped_workers_shard_is_redone_and_it_cannot_spoil_that_when_it_wakes(rank, start, store, tmp_path):
    by_rank = one_faulty(rank, faults.stops_as_it_writes, tmp_path)
    by_rank[1 - rank] = partial(faults.starts_after, tmp_path / "struck", patient=True)
    workers = start(*by_rank)
    wait_until(lambda: committed(tmp_path / "s") == committed(store.path), workers[1 - rank])
    workers[rank].send_signal(signal.SIGCONT)
    assert [worker.wait(60) for worker in workers] == [0, 0]
    assert snapshot(tmp_path / "s") == snapshot(store.path)
    named = f"worker {rank} (process {workers[rank].pid} on {socket.gethostname()}) has stalled"
    assert f"{named}, so worker {1 - rank} redoes its train shard 0" in (tmp_path / "log").read_text()


@pytest.mark.parametrize("rank", [0, 1])
def test_a_worker_that_never_wakes_ends_the_job_and_the_same_board_serves_a_restart(rank, start, store, tmp_path):
    workers = start(*one_faulty(rank, faults.stops_as_it_writes, tmp_path))
    assert workers[1 - rank].wait(60) == 1  # only a failure makes torchrun end the other
    assert f"error: worker {rank} (process {workers[rank].pid} " in (tmp_path / "log").read_text()
    assert committed(tmp_path / "s") == committed(store.path)
    workers[rank].kill()
    workers[rank].wait()

    again = start(ExitStack, ExitStack)
    assert [worker.wait(60) for worker in again] == [0, 0]
    assert snapshot(tmp_path / "s") == snapshot(store.path)


@pytest.mark.parametrize(("rank", "status"), [(0, 1), (1, 0)])
def test_the_store_is_finished_without_a_worker_whose_device_hangs(rank, status, start, store, tmp_path):
    workers = start(*one_faulty(rank, faults.hangs_in_the_device, tmp_path))
    assert [worker.wait(60) for worker in workers] == [status, status]
    assert snapshot(tmp_path / "s") == snapshot(store.path)
    assert f"worker {rank} (process {workers[rank].pid} " in (tmp_path / "log").read_text()


def test_a_lone_worker_that_hangs_ends_with_its_name(flags, tmp_path):
    fault = partial(faults.hangs_in_the_device, tmp_path / "struck")
    with extraction_command(arguments("run", **flags | {"stall_seconds": 0.5}), tmp_path / "log", fault) as worker:
        assert worker.wait(60) == 1
    last_line = (tmp_path / "log").read_text().splitlines()[-1]
    assert last_line.startswith(f"error: worker 0 (process {worker.pid} ")
    assert "--stall-seconds 0.5, and no other worker can take over" in last_line


def test_compiling_the_first_batch_is_no_stall(flags, tmp_path):
    command = arguments("run", **flags | {"stall_seconds": 1})
    with extraction_command(command, tmp_path / "log", partial(faults.compiles_for, 2)) as worker:
        assert worker.wait(60) == 0, (tmp_path / "log").read_text()


def test_a_slow_load_is_no_stall_and_the_others_do_not_wait_for_it(start, store, tmp_path):
    workers = start(*[partial(faults.starts_after, tmp_path / name, patient=True) for name in ("loaded", "never")])
    wait_until((tmp_path / "s/commits/plan.json").exists, workers[0])
    time.sleep(1.5 * STALL_SECONDS)
    (tmp_path / "loaded").touch()
    assert [worker.wait(60) for worker in workers] == [0, 0]
    assert "no progress" not in (tmp_path / "log").read_text()
    assert snapshot(tmp_path / "s") == snapshot(store.path)


def test_a_child_that_is_stopped_does_not_hold_up_the_end(flags, store, monkeypatch):
    started = []
    start = Children.start

    def start_and_stop(*arguments):
        started.append(start(*arguments).process)
        started[-1].send_signal(signal.SIGSTOP)

    monkeypatch.setattr(Children, "start", start_and_stop)
    with forked_children("extract"):
        extract("run", workers=2, **flags | {"stall_seconds": 600})
    assert snapshot(flags["store"]) == snapshot(store.path)
    assert [process.poll() for process in started] == [-signal.SIGKILL]
