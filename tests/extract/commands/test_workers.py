"""Several workers write the store that one writes, also when one of them dies, is stopped or hangs."""

import socket
import time
from contextlib import ExitStack, nullcontext
from functools import partial

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from dflash_extract.commands import extract as command
from dflash_extract.write.shards import ShardMaker
from dflash_shared.elastic import loopback_store
from support import worker_faults as faults
from support.helpers import arguments, extract, make_target, snapshot, write_rows
from support.processes import extraction_command, wait_until

pytestmark = pytest.mark.slow

STALL_SECONDS = 3


@pytest.fixture
def flags(store_flags, tmp_path):
    return store_flags | {"store": tmp_path / "s", "final_hidden": True, "stall_seconds": STALL_SECONDS}


@pytest.fixture
def start(flags, tmp_path):
    """Start a worker for each of the given faults, by rank. This process hosts the store, as torchrun's agent would."""
    kv_store = loopback_store()

    def start_workers(*by_rank):
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(kv_store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
        workers = []
        for rank, fault in enumerate(by_rank):
            own = {"RANK": str(rank), "WORLD_SIZE": str(len(by_rank))}
            process = extraction_command(arguments("run", **flags), tmp_path / "log", fault, shared | own)
            workers.append(running.enter_context(process))
        return workers

    with ExitStack() as running:
        yield start_workers


@pytest.mark.parametrize("action", [faults.die, faults.stop, faults.hang])
def test_the_command_finishes_by_itself_and_names_the_worker(action, flags, store, tmp_path, monkeypatch):
    mark = tmp_path / "struck"
    faulty = partial(faults.local_worker_with, partial(faults.strikes, action, mark))
    monkeypatch.setattr(command, "_run_local_worker", faulty)
    with faults.starts_after(mark):
        notes = extract.notes("run", workers=2, **flags)
    assert f"warning: worker 1 (process {mark.read_text()} on {socket.gethostname()})" in notes
    assert snapshot(tmp_path / "s") == snapshot(store.path)
    assert not psutil.pid_exists(int(mark.read_text()))


def test_others_alone_write_the_same_store(flags, store, monkeypatch):
    def wait_for_the_others(*_):
        while len(list(flags["store"].glob("commits/*-*.json"))) < len(list(store.path.glob("commits/*-*.json"))):
            time.sleep(0.05)

    monkeypatch.setattr(ShardMaker, "fill", wait_for_the_others)
    extract("run", workers=3, **flags | {"stall_seconds": 600})
    assert snapshot(flags["store"]) == snapshot(store.path)


def test_a_worker_that_is_still_loading_does_not_hold_up_the_end(flags, store, tmp_path, monkeypatch):
    never_loads = partial(faults.local_worker_with, partial(faults.starts_after, tmp_path / "never"))
    monkeypatch.setattr(command, "_run_local_worker", never_loads)
    others = psutil.Process().children()
    extract("run", workers=2, **flags | {"stall_seconds": 600})
    assert snapshot(flags["store"]) == snapshot(store.path)
    assert set(psutil.Process().children()) <= set(others)


def test_a_workers_error_names_the_document(tmp_path, monkeypatch):
    poisoned_token = 261
    file = make_target(tmp_path / "model", tokenizer=False) / "model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(file).items()}
    weights["model.embed_tokens.weight"][poisoned_token] = torch.nan
    save_file(weights, file)

    def only_watch(maker, _shards):
        while True:
            maker._advance(0)
            time.sleep(0.05)

    # Rank 0 takes no shard, and the second document is not in the sample for the statistics.
    monkeypatch.setattr(ShardMaker, "fill", only_watch)
    rows = [{"input_ids": [20, 21 + number], "loss_mask": [0, 1]} for number in range(20)]
    rows[1]["input_ids"][1] = poisoned_token
    flags = {"data": write_rows(tmp_path / "d.jsonl", rows), "shard_tokens": 2, "val_fraction": 0, "workers": 2}
    assert "d.jsonl line 2 are not finite" in extract.refusal("run", model=file.parent, store=tmp_path / "s", **flags)


@pytest.mark.parametrize(("rank", "action"), [(0, faults.stop), (1, faults.stop), (0, faults.hang), (1, faults.die)])
def test_under_torchrun_the_worker_is_named_and_a_restart_finishes(rank, action, start, store, tmp_path):
    by_rank = [partial(faults.starts_after, tmp_path / "struck")] * 2
    by_rank[rank] = partial(faults.strikes, action, tmp_path / "struck")
    workers = start(*by_rank)
    assert workers[1 - rank].wait(120) == 1  # only a failure makes torchrun end the other
    assert f"error: worker {rank} (process {workers[rank].pid} " in (tmp_path / "log").read_text()
    workers[rank].kill()
    workers[rank].wait()

    assert [worker.wait(120) for worker in start(nullcontext, nullcontext)] == [0, 0]
    assert snapshot(tmp_path / "s") == snapshot(store.path)


def test_under_torchrun_rank_0s_refusal_ends_the_others_at_once(start, flags, tmp_path):
    flags |= {"data": tmp_path / "missing.jsonl", "stall_seconds": 600}
    assert [worker.wait(120) for worker in start(nullcontext, nullcontext)] == [1, 1]
    assert (tmp_path / "log").read_text().count("missing.jsonl") == 2


def test_a_lone_worker_that_hangs_ends_with_its_name(flags, tmp_path):
    (tmp_path / "joined").touch()
    fault = partial(faults.strikes, faults.hang, tmp_path / "struck")
    with extraction_command(arguments("run", **flags | {"stall_seconds": 0.5}), tmp_path / "log", fault) as worker:
        assert worker.wait(120) == 1
    last_line = (tmp_path / "log").read_text().splitlines()[-1]
    assert last_line.startswith(f"error: worker 0 (process {worker.pid} ") and "--stall-seconds 0.5" in last_line


def test_compiling_the_first_batch_is_no_stall(flags, tmp_path):
    words = arguments("run", **flags | {"stall_seconds": 1})
    with extraction_command(words, tmp_path / "log", partial(faults.compiles_for, 2)) as worker:
        assert worker.wait(120) == 0, (tmp_path / "log").read_text()


def test_a_slow_load_is_no_stall_and_the_others_do_not_wait_for_it(start, store, tmp_path):
    workers = start(*[partial(faults.starts_after, tmp_path / name) for name in ("loaded", "never")])
    wait_until((tmp_path / "joined").exists, workers[0])
    time.sleep(1.5 * STALL_SECONDS)
    (tmp_path / "loaded").touch()
    assert [worker.wait(120) for worker in workers] == [0, 0]
    assert "no progress" not in (tmp_path / "log").read_text()
    assert snapshot(tmp_path / "s") == snapshot(store.path)
