import numpy as np
import pytest

from dflash_extract.write.placement import place
from dflash_shared import open_store
from dflash_shared.store import layout
from support.helpers import extract, make_target, write_rows


@pytest.mark.parametrize("seed", range(20))
def test_documents_lie_entirely_in_one_shard_and_never_overlap(seed):
    documents = np.zeros(60, layout.DOCUMENT)
    lengths = documents["length"] = np.random.default_rng(seed).integers(1, 101, size=60)
    shards = place(documents, np.arange(60), np.zeros(60, int), shard_tokens=100, shard_rows=128)
    starts = documents["start"]
    assert (starts % 128 + lengths <= 100).all()
    assert (starts[1:] >= starts[:-1] + lengths[:-1]).all()
    assert set(starts // 128) == set(range(shards))


def test_only_the_default_shard_grows_to_fit_a_document(tmp_path):
    model = make_target(tmp_path / "m", max_position_embeddings=10**5)
    data = write_rows(tmp_path / "d.jsonl", [{"input_ids": [5] * 70_000, "loss_mask": [1] * 70_000}])
    flags = {"model": model, "data": data, "store": tmp_path / "s", "max_length": 10**5, "dry_run": True}
    assert extract.json("run", **flags)["stored_tokens"] == 70_000
    assert "raise --shard-tokens" in extract.refusal("run", shard_tokens=66_000, **flags)


def test_huge_shards_take_the_room_of_their_data(store, store_flags, tmp_path):
    facts = extract.json("run", store=tmp_path / "s", **store_flags | {"shard_tokens": 10**9})
    huge = open_store(tmp_path / "s")
    assert facts["shards"] == 2
    assert huge.manifest.shard_rows < facts["tokens"] + 64
    assert facts["bytes"] < extract.json("info", store.path)["bytes"]
    for got, expected in zip(huge.documents(), store.documents(), strict=True):
        assert got.tokens.tolist() == expected.tokens.tolist()
