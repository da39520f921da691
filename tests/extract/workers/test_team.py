"""Several workers make the store that one makes, and the failure of one stops them all with its cause."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from dflash_extract.workers import shards
from dflash_shared.processes import Children
from support.helpers import extract, make_target, snapshot, write_rows
from support.processes import forked_children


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
    assert 0 < extract.json("info", tmp_path / "s")["committed_shards"] <= 2

    with monkeypatch.context() as patch:
        patch.setattr(shards.ShardMaker, "fill", lambda *_: None)  # or the leader would finish before the others start
        extract("run", workers=3, **flags)  # in new interpreters too, as a user's workers are
    assert snapshot(tmp_path / "s") == snapshot(store.path)
    assert [process.poll() is not None for process in started] == [True, True, True]


def test_a_workers_error_names_the_document(tmp_path, monkeypatch):
    poisoned_token = 261
    file = make_target(tmp_path / "model", tokenizer=False) / "model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(file).items()}
    weights["model.embed_tokens.weight"][poisoned_token] = torch.nan
    save_file(weights, file)

    # The leader claims nothing, and the second document is not in the sample for the statistics.
    monkeypatch.setattr(shards.ShardMaker, "fill", lambda *_: None)
    rows = [{"input_ids": [20, 21 + number], "loss_mask": [0, 1]} for number in range(20)]
    rows[1]["input_ids"][1] = poisoned_token
    flags = {"data": write_rows(tmp_path / "d.jsonl", rows), "shard_tokens": 2, "val_fraction": 0, "workers": 2}
    with forked_children("extract"):
        error = extract.refusal("run", model=file.parent, store=tmp_path / "s", **flags)
    assert "worker 1: " in error
    assert "d.jsonl line 2 are not finite" in error
