import numpy as np
import pytest

from dflash_extract.plan.plan import held_out, place
from dflash_shared import open_store
from support.helpers import extract


def test_validation_is_capped_and_copies_stay_together():
    hashes = np.random.default_rng(0).integers(2**63, size=50_000).astype(np.uint64)
    assert [held_out(hashes, hashes, f).sum() for f in (0, 1e-9, 0.01, 0.5, 1)] == [0, 1, 500, 2000, 50_000]
    each_twice = np.tile(hashes[:101], 2)
    first, second = np.split(held_out(each_twice, each_twice, 0.255), 2)
    assert first.any() and (first == second).all()
    assert not held_out(hashes[:1], hashes[:1], 0.9).any()


@pytest.mark.parametrize("seed", range(20))
def test_documents_lie_whole_in_one_shard_and_never_overlap(seed):
    lengths = np.random.default_rng(seed).integers(1, 101, size=60)
    plan = place(np.arange(60), lengths.tolist(), shard_tokens=100, shard_rows=128)
    assert (plan.starts % 128 + lengths <= 100).all()
    assert (plan.starts[1:] >= plan.starts[:-1] + lengths[:-1]).all()
    assert set(plan.starts // 128) == set(range(plan.shards))


@pytest.mark.parametrize("openings", [1, 2, 100])
def test_conversations_are_held_out_whole_but_for_copies_in_training(openings):
    generator = np.random.default_rng(openings)
    last = np.concatenate([generator.permutation(100), np.full(100, -1)])  # half of the rows are one row
    hashes = np.stack([1000 + last % openings, 2000 + last, last], 1)
    held = held_out(hashes.flatten(), last.repeat(3), 0.1).reshape(-1, 3)
    assert not set(hashes[held]) & set(hashes[~held])
    assert held[:, 1].tolist() == held[:, 2].tolist() and held[:, 2].sum() == 20


def test_huge_shards_take_the_room_of_their_data(store, store_flags, tmp_path):
    facts = extract.json("run", store=tmp_path / "s", **store_flags | {"shard_tokens": 10**9})
    huge = open_store(tmp_path / "s")
    assert facts["shards"] == 2
    assert huge.manifest.shard_rows < facts["tokens"] + 64
    assert facts["bytes"] < extract.json("info", store.path)["bytes"]
    for got, expected in zip(huge.documents(), store.documents(), strict=True):
        assert got.tokens.tolist() == expected.tokens.tolist()
