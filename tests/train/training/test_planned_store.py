"""A store that is only planned gives the dry run of the finished one, and nothing else."""

import shutil

import pytest

from support.helpers import SMALL_DRAFTER, branching_rows, extract, token_rows, train, write_rows


@pytest.mark.parametrize("coding", [{"codec": "bf16"}, {"codec": "int4"}, {"bits": 2}])
@pytest.mark.slow
def test_a_dry_run_is_the_same_before_and_after_extraction(target, coding, tmp_path):
    flags = {"model": target, "store": tmp_path / "s", "data": write_rows(tmp_path / "d.jsonl", branching_rows(30))}
    run = {"store": tmp_path / "s", "out": tmp_path / "r", "dry_run": True, "drafter": "dspark"}
    extract("run", plan_only=True, **flags, **coding)
    before = train.json("run", **run)
    assert "only planned" in train.refusal("run", store=tmp_path / "s", out=tmp_path / "r")
    extract("run", **flags, **coding)
    after = train.json("run", **run)
    # Decoding needs the fitted tables.
    for key in ("flops_per_step", "flops_per_block", "peak_memory_bytes", "read_bytes_per_second"):
        assert before.pop(key) == pytest.approx(after.pop(key), rel=0 if coding.get("codec") == "bf16" else 0.1)
    assert before == after


@pytest.mark.slow
def test_a_planned_store_can_be_added_to_or_follow_a_run(store, store_flags, run, tmp_path):
    flags = store_flags | {"data": write_rows(tmp_path / "d.jsonl", token_rows(10, seed=1)), "val_fraction": 0}
    extract("run", store=tmp_path / "s", plan_only=True, **flags)
    dry = {"out": tmp_path / "r", "dry_run": True, "steps": 8} | SMALL_DRAFTER
    assert len(train.json("run", store=store.path, add_store=tmp_path / "s", **dry)["sources"]) == 2
    for start in ("init", "from_checkpoint"):
        assert train.json("run", store=tmp_path / "s", **{start: run}, **dry)["sources"]["d"]["documents"] == 10


@pytest.mark.slow
def test_a_dry_run_leaves_out_an_unfinished_append_as_the_run_does(store, store_flags, tmp_path):
    growing = shutil.copytree(store.path, tmp_path / "s")
    dry = {"store": growing, "out": tmp_path / "r", "dry_run": True} | SMALL_DRAFTER
    before = train.json("run", **dry)["sources"]
    more = write_rows(tmp_path / "more.jsonl", token_rows(10, seed=1))
    extract("run", store=growing, append=True, plan_only=True, **store_flags | {"data": more})
    assert train.json("run", **dry)["sources"] == before
    assert "is left out" in train.notes("run", **dry)
