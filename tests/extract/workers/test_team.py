"""Several workers make the store that one makes, and the failure of one stops them all with its cause."""

import subprocess

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

from dflash_extract.workers import shards, team
from dflash_shared import DFlashError
from dflash_shared.processes import Children
from support.helpers import arguments, extract, make_target, snapshot, write_rows
from support.processes import BIN, forked_children
from support.s3 import free_ports


@pytest.fixture
def started(monkeypatch):
    """The process of every child that the test starts."""
    processes = []
    start = Children.start

    def recorded_start(*args, **options):
        child = start(*args, **options)
        processes.append(child.process)
        return child

    monkeypatch.setattr(Children, "start", recorded_start)
    return processes


def test_a_killed_worker_stops_the_run_and_other_workers_finish_the_same_store(
    store, store_flags, started, tmp_path, monkeypatch
):
    flags = store_flags | {"store": tmp_path / "s", "final_hidden": True}
    compute = shards.ShardMaker.compute

    def kill_the_other_after_one_shard(self, split, shard):
        if shard > 0:
            started[0].kill()
            started[0].wait()
        return compute(self, split, shard)

    # This worker is not forked. It is still importing when it is killed, so it cannot have finished first.
    with monkeypatch.context() as patch:
        patch.setattr(shards.ShardMaker, "compute", kill_the_other_after_one_shard)
        assert "worker 1 was killed by SIGKILL" in extract.refusal("run", workers=2, **flags)
    assert 0 < extract.json("info", tmp_path / "s")["committed_shards"] <= 4

    extract("run", workers=3, **flags)  # in new interpreters too, as a user's workers are
    assert snapshot(tmp_path / "s") == snapshot(store.path)
    assert [process.poll() is not None for process in started] == [True, True, True]


def test_a_workers_error_names_the_document(tmp_path):
    poisoned_token = 261
    file = make_target(tmp_path / "model", tokenizer=False) / "model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(file).items()}
    weights["model.embed_tokens.weight"][poisoned_token] = torch.nan
    save_file(weights, file)

    # The second shard is worker 1's, and its document is not in the sample for the statistics.
    rows = [{"input_ids": [20, 21 + number], "loss_mask": [0, 1]} for number in range(20)]
    rows[1]["input_ids"][1] = poisoned_token
    flags = {"data": write_rows(tmp_path / "d.jsonl", rows), "shard_tokens": 2, "val_fraction": 0, "workers": 2}
    with forked_children("extract"):
        error = extract.refusal("run", model=file.parent, store=tmp_path / "s", **flags)
    assert "worker 1: " in error
    assert "d.jsonl line 2 are not finite" in error


def test_torchrun_gives_the_same_store(store, store_flags, tmp_path):
    (port,) = free_ports(1)
    torchrun = arguments(BIN / "torchrun", nproc_per_node=2, no_python=True, master_addr="127.0.0.1", master_port=port)
    flags = store_flags | {"store": tmp_path / "s", "final_hidden": True, "device": "cpu"}
    printed = subprocess.check_output(torchrun + arguments(BIN / "dflash-extract", "run", **flags), text=True)
    assert printed.count("holds 40 documents") == 1
    assert snapshot(tmp_path / "s") == snapshot(store.path)


@pytest.mark.parametrize("rank", [0, 1])
def test_nobody_waits_for_ever_on_a_silent_node(rank, monkeypatch):
    monkeypatch.setattr(team, "_SILENCE_SECONDS", 0.2)
    with pytest.raises(DFlashError, match=f"worker {1 - rank} has gone silent"):
        team.ShardWorkers(dist.HashStore(), rank, 2).wait("never")
