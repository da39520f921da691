import multiprocessing
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

from dflash_extract.target.forward import Target
from dflash_extract.target.placement import share_out
from dflash_extract.workers import shards, team
from dflash_shared import DFlashError, open_store
from support.helpers import arguments, extract, make_target, snapshot, write_rows
from support.s3 import free_ports


def test_a_killed_worker_stops_the_run_and_other_workers_finish_the_same_store(
    store, store_flags, tmp_path, monkeypatch
):
    flags, compute = store_flags | {"store": tmp_path / "s", "final_hidden": True}, shards.ShardMaker.compute

    def kill_the_other(self, split, shard):
        for child in multiprocessing.active_children() if shard else ():
            child.kill()
        return compute(self, split, shard)

    with monkeypatch.context() as patch:
        patch.setattr(shards.ShardMaker, "compute", kill_the_other)
        assert "worker 1 was killed by SIGKILL" in extract.refusal("run", workers=2, **flags)
    assert 0 < extract.json("info", tmp_path / "s")["committed_shards"] <= 4
    extract("run", workers=3, **flags)
    assert snapshot(tmp_path / "s") == snapshot(store.path)
    assert not multiprocessing.active_children()


def test_a_workers_error_names_the_document(tmp_path):
    file = make_target(tmp_path / "model", tokenizer=False) / "model.safetensors"
    weights = {name: each.clone() for name, each in load_file(file).items()}
    weights["model.embed_tokens.weight"][261] = torch.nan
    save_file(weights, file)
    # The second shard is worker 1's, and its document is not in the sample for the statistics.
    rows = [{"input_ids": [20, 261 if n == 1 else 21 + n], "loss_mask": [0, 1]} for n in range(20)]
    flags = {"data": write_rows(tmp_path / "d.jsonl", rows), "shard_tokens": 2, "val_fraction": 0, "workers": 2}
    error = extract.refusal("run", model=file.parent, store=tmp_path / "s", **flags)
    assert "worker 1: " in error and "d.jsonl line 2 are not finite" in error


def test_torchrun_gives_the_same_store(store, store_flags, tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={free_ports(1)[0]}"]
    program = Path(sys.executable).with_name("dflash-extract")
    words = arguments(program, "run", store=tmp_path / "s", final_hidden=True, device="cpu", **store_flags)
    assert subprocess.check_output(launcher + words, text=True, timeout=300).count("holds 40 documents") == 1
    assert snapshot(tmp_path / "s") == snapshot(store.path)


@pytest.mark.parametrize("rank", [0, 1])
def test_nobody_waits_for_ever_on_a_silent_node(rank, monkeypatch):
    monkeypatch.setattr(team, "_SILENCE_SECONDS", 0.2)
    with pytest.raises(DFlashError, match=f"worker {1 - rank} has gone silent"):
        team.ShardWorkers(dist.HashStore(), rank, 2).wait("never")


def test_running_out_of_memory_halves_the_batch_and_goes_on(store, store_flags, tmp_path, monkeypatch):
    run, room, refused = Target.forward, 70, []

    def small_device(self, documents, multiple=1):
        if sum(map(len, documents)) > room:
            refused.append(len(documents))
            raise torch.OutOfMemoryError
        return run(self, documents, multiple)

    monkeypatch.setattr(Target, "forward", small_device)
    extract("run", store=tmp_path / "s", **store_flags)
    assert 1 <= len(refused) <= 2  # the smaller size is kept
    for got, expected in zip(open_store(tmp_path / "s").documents(), store.documents(), strict=True):
        torch.testing.assert_close(got.hidden, expected.hidden, rtol=2**-7, atol=1e-5)

    room = 10
    (tmp_path / "s/commits/val-000000.json").unlink()
    assert "alone runs the device out of memory" in extract.refusal("run", store=tmp_path / "s", **store_flags)
    assert "ran out of memory" in extract.refusal("run", store=tmp_path / "new", **store_flags)


def test_gpus_are_shared_out_without_overlap():
    assert share_out(3, 1, None) == [["cuda:0"], ["cuda:1"], ["cuda:2"]]
    assert share_out(5, 2, None) == [["cuda:0", "cuda:1"], ["cuda:2", "cuda:3"]]
    assert share_out(8, 1, 1) == [["cuda:0"]]
    with pytest.raises(DFlashError, match="more than the 2 that are visible"):
        share_out(2, 1, 3)


def test_a_dry_run_counts_without_weights_and_writes_nothing(store, store_flags, target, tmp_path):
    (tmp_path / "config.json").write_bytes((target / "config.json").read_bytes())
    plan = extract.json(
        "run", store=tmp_path / "s", dry_run=True, final_hidden=True, **store_flags | {"model": tmp_path}
    )
    facts = extract.json("info", store.path)
    assert all(plan[name] == facts[name] for name in ("documents", "tokens", "supervised_tokens", "shards", "layers"))
    assert 0.6 < plan["bytes"] / facts["bytes"] < 1.2 and plan["free_bytes"] > 0
    assert [each.name for each in tmp_path.iterdir()] == ["config.json"]
