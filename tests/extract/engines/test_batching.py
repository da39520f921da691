import numpy as np
import pytest

from dflash_extract.engines.batching import packed_batches, padded_batches


def test_packed_batches_are_full_and_hold_every_document_once():
    lengths = np.random.default_rng(0).lognormal(7.2, 0.8, 36).clip(16, 8192).astype(int)
    groups = packed_batches([*lengths.tolist(), 20_000], 16384)
    assert sorted(index for group in groups for index in group) == list(range(37))
    assert groups[0] == [36]  # longer than a batch, and so alone
    sizes = [lengths[group].sum() for group in groups[1:]]
    assert max(sizes) <= 16384 and min(sizes[:-1]) > 0.98 * 16384


@pytest.mark.parametrize("seed", range(20))
def test_padded_batches_cover_every_document_with_little_padding(seed):
    lengths = np.random.default_rng(seed).integers(1, 300, size=80)
    groups = padded_batches(lengths.tolist(), 256)
    assert sorted(index for group in groups for index in group) == list(range(80))
    for group in groups:
        padded = len(group) * lengths[group].max()
        assert padded <= 256 or len(group) == 1
        assert lengths[group].sum() >= 0.9 * padded
    assert len(groups) < 80  # a batch for each document would pass all of the above


def test_no_document_is_padded_across_the_boundary():
    assert padded_batches([16, 17, 16, 17], 256) == [[1, 3, 0, 2]]
    assert padded_batches([16, 17, 16, 17], 256, boundary=16) == [[1, 3], [0, 2]]
