import numpy as np
import pytest
import torch

from dflash_extract.plan.plan import anchor_layers, held_out, padded_batches, place
from dflash_extract.plan.statistics import measure_states


@pytest.mark.parametrize(
    ("depth", "layers"), [(64, [1, 16, 31, 46, 61]), (36, [1, 9, 17, 25, 33]), (6, [1, 2, 3]), (2, [0])]
)
def test_default_layers_are_the_published_ones(depth, layers):
    assert anchor_layers(None, depth) == layers


def test_validation_is_capped_and_copies_stay_together():
    hashes = np.random.default_rng(0).integers(2**63, size=50_000).astype(np.uint64)
    assert [held_out(hashes, hashes, f).sum() for f in (0, 1e-9, 0.01, 0.5, 1)] == [0, 1, 500, 2000, 50_000]
    first, second = np.split(held_out(*[np.tile(hashes[:101], 2)] * 2, 0.255), 2)
    assert first.any() and (first == second).all()
    assert not held_out(hashes[:1], hashes[:1], 0.9).any()


@pytest.mark.parametrize("seed", range(20))
def test_documents_lie_whole_in_one_shard_and_never_overlap(seed):
    lengths = np.random.default_rng(seed).integers(1, 101, size=60)
    plan = place(np.arange(60), lengths.tolist(), shard_tokens=100, shard_rows=128)
    assert (plan.starts % 128 + lengths <= 100).all()
    assert (plan.starts[1:] >= plan.starts[:-1] + lengths[:-1]).all()
    assert set(plan.starts // 128) == set(range(plan.shards))


@pytest.mark.parametrize("seed", range(20))
def test_batches_cover_every_document_with_little_padding(seed):
    lengths = np.random.default_rng(seed).integers(1, 300, size=80)
    groups = list(padded_batches(lengths.tolist(), 256))
    assert sorted(index for group in groups for index in group) == list(range(80))
    for group in groups:
        padded = len(group) * lengths[group].max()
        assert (padded <= 256 or len(group) == 1) and lengths[group].sum() >= 0.9 * padded


def test_statistics_leave_out_first_tokens_and_sinks():
    states = torch.randn(4, 50, 2, 8, generator=torch.Generator().manual_seed(0)) * 3 + 1
    usual = torch.cat([states[:, 1:7], states[:, 8:]], 1).flatten(0, 1)
    states[:, 0], states[:, 7] = 9, 26_000
    found = measure_states(states, kept_of_each=50)
    assert torch.equal(found.sample, usual.bfloat16())
    torch.testing.assert_close(found.mean, usual.mean(0))
    torch.testing.assert_close(found.std, usual.std(0, correction=0))


@pytest.mark.parametrize("openings", [1, 2, 100])
def test_conversations_are_held_out_whole_but_for_copies_in_training(openings):
    generator = np.random.default_rng(openings)
    last = np.concatenate([generator.permutation(100), np.full(100, -1)])  # half of the rows are one row
    hashes = np.stack([1000 + last % openings, 2000 + last, last], 1)
    held = held_out(hashes.flatten(), last.repeat(3), 0.1).reshape(-1, 3)
    assert not set(hashes[held]) & set(hashes[~held])
    assert held[:, 1].tolist() == held[:, 2].tolist() and held[:, 2].sum() == 20
