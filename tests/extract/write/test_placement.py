import numpy as np
import pytest
import xarray

from dflash_extract.write import placement
from dflash_shared import open_store
from support.helpers import extract, snapshot, token_rows, write_rows


@pytest.mark.slow
@pytest.mark.parametrize("limit", [("_MOST_FILES", 39), ("_MOST_SHARDS", 4)], ids=str)
def test_default_shards_grow_until_the_files_are_few_enough(target, limit, tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    rows = [{"input_ids": rng.integers(4, 260, 500).tolist(), "loss_mask": [0] * 498 + [1, 1]} for _ in range(600)]
    flags = {"model": target, "data": write_rows(tmp_path / "d.jsonl", rows), "store": tmp_path / "s"}
    flags["val_fraction"] = 0.25  # 225,000 tokens for training, and 75,000 for validation
    assert extract.json("run", dry_run=True, **flags)["shards"] == 4 + 2
    monkeypatch.setattr(placement, *limit)
    assert extract.json("run", dry_run=True, shard_tokens=65536, **flags)["shards"] == 4 + 2
    assert extract.json("run", dry_run=True, **flags)["shard_files"] == (2 + 2) * 8

    facts = extract.json("run", **flags)
    whole = snapshot(tmp_path / "s")
    assert open_store(tmp_path / "s").manifest.shard_rows == 131_072
    assert (facts["shards"], facts["files"]) == (2 + 2, len(set(whole) - {".lock"}))
    for split in ("train", "val"):
        (tmp_path / f"s/{split}/tokens/c/1").unlink()
    extract("run", **flags)
    assert snapshot(tmp_path / "s") == whole


@pytest.mark.filterwarnings("ignore:Object at")  # of `commits/`
@pytest.mark.parametrize("coding", [{}, {"codec": "int4"}, {"bits": 1.5}], ids=str)
def test_xarray_opens_a_store(store, coding, tmp_path):
    extract("convert", store.path, tmp_path / "s", **coding)
    tree = xarray.open_datatree(tmp_path / "s", engine="zarr", consolidated=False)
    start, length = tree["train/documents"].isel(document=3).values[:2]
    document = tree["train"].isel(token=slice(start, start + length))
    assert document["tokens"].values.tolist() == store[3].tokens.tolist()
    assert all(array.sizes["token"] == length for array in document["hidden"].values())
    assert tree["target/embedding"].dims == ("vocabulary", "channel")
    assert tree["statistics/std"].sizes == {"layer": 3, "channel": 32}


def test_sources_are_kept_apart_unless_they_share_much(target, tmp_path):
    def extracted(name, rows):
        data = write_rows(tmp_path / f"{name}.jsonl", rows)
        extract("run", model=target, data=data, store=tmp_path / name, source_column="owner", val_fraction=0)
        assert extract.json("verify", tmp_path / name, model=target, sample=200)["ok"]
        store = open_store(tmp_path / name)
        assert [document.tokens.tolist() for document in store] == [row["input_ids"] for row in rows]
        in_order = np.sort(store.index("train"), order="start")
        return np.count_nonzero(np.diff(in_order["source"])), store.manifest.splits["train"].stored_tokens

    def after(prefix, row, owner):
        return {
            "input_ids": prefix + row["input_ids"],
            "loss_mask": [0] * len(prefix) + row["loss_mask"],
            "owner": owner,
        }

    system = list(range(4, 40))
    rows = [after(system, row, number % 2) for number, row in enumerate(token_rows(100))]
    changes, stored = extracted("one system prompt", rows)
    assert changes == 1 and stored <= sum(len(row["input_ids"]) for row in rows) - 98 * len(system)
    twice = [after(system[number:] + system, row, owner) for number, row in enumerate(token_rows(9)) for owner in "ab"]
    changes, stored = extracted("the same documents", twice)
    assert changes >= 9 and stored == sum(len(row["input_ids"]) + 1 for row in twice[::2])
