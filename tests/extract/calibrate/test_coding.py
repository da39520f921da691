"""`joint` is no longer fitted, and the stores that have it keep working. The archive was written in format 2."""

import tarfile
from pathlib import Path

import pytest
import torch

from dflash_shared import open_store
from support.helpers import ROOT, extract, make_target, snapshot, token_rows, write_rows

FLAGS = {"model": "tiny", "data": "data.jsonl", "layers": "0,1,2,3,4", "top_k": 2, "shard_tokens": 128, "device": "cpu"}


@pytest.fixture(autouse=True)
def released(tmp_path, monkeypatch):
    """Unpack the stores `joint`, `planned` and `planned-joint`, and make their target."""
    monkeypatch.chdir(tmp_path)
    with tarfile.open(ROOT / "tests/formats/joint/2.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    make_target(tmp_path / "tiny")


def test_joint_is_refused_for_a_new_store():
    extract("run", store="exact", codec="bf16", **FLAGS)
    before = snapshot(Path())
    for store in ("new", "planned-joint"):
        assert "give --bits 1.5" in extract.refusal("run", store=store, codec="joint", **FLAGS)
    assert "give --bits 1.5" in extract.refusal("convert", "exact", "new", codec="joint")
    assert snapshot(Path()) == before


def test_a_joint_store_is_resumed_with_its_own_tables():
    tables = snapshot(Path("joint/codec"))
    Path("joint/commits/train-000001.json").unlink()
    extract("run", store="joint", codec="joint", **FLAGS)
    assert extract.json("verify", "joint", model="tiny")["ok"]
    assert snapshot(Path("joint/codec")) == tables


def test_its_damaged_tables_need_a_copy_in_any_format():
    extract("convert", "joint", "converted")
    for store, cause in (("joint", "earlier format"), ("converted", "joint is no longer fitted")):
        Path(store, "codec/joint_basis/c/0/0/0").write_bytes(b"cut")
        refusal = extract.refusal("run", store=store, codec="joint", **FLAGS)
        assert cause in refusal and "from a copy" in refusal


@pytest.mark.slow
def test_a_joint_store_can_lose_layers_and_take_more_data():
    extract("convert", "joint", "less", layers="0,4")
    for full, less in zip(open_store("joint"), open_store("less"), strict=True):
        torch.testing.assert_close(full.hidden[:, [0, 4]], less.hidden)
    more = write_rows(Path("more.jsonl"), token_rows(9, seed=1))
    for store in ("joint", "less"):
        assert extract.json("run", model="tiny", data=more, store=store, append=True)["codec"] == "joint"
        assert extract.json("verify", store, model="tiny", sample=21)["ok"]
    assert "cannot bring back" in extract.refusal("convert", "joint", "more-bits", codec="int2")
    assert extract.json("convert", "joint", "fewer-bits", bits=1.5)["codec"] == "principal"


def test_a_store_that_a_release_planned_ends_as_that_of_a_plain_run():
    extract("run", store="planned", **FLAGS)
    extract("run", store="plain", **FLAGS)
    assert snapshot(Path("planned")) == snapshot(Path("plain"))
