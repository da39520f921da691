from unittest import mock

import torch

from dflash_shared.store.cache import DocumentCache

LIMIT = 1 << 20


def misses(cache, keys):
    """Read one epoch of 100 kB documents, and return how many of them were not in the cache."""
    count = 0
    for key in keys:
        expected = torch.full((25_000,), float(key))
        read = mock.Mock(return_value={"x": expected})
        assert torch.equal(cache.get(str(key), read)["x"], expected)
        count += read.call_count
    return count


def size(folder):
    return sum(file.stat().st_size for file in folder.iterdir())


def test_a_store_larger_than_the_cache_still_hits_for_the_part_that_fits(tmp_path):
    cache = DocumentCache(tmp_path, LIMIT, "a")
    assert misses(cache, range(30)) == 30
    assert 20 <= misses(cache, range(30)) <= 22
    assert size(tmp_path) <= LIMIT


def test_another_stores_documents_make_way_and_a_lower_limit_holds(tmp_path):
    misses(DocumentCache(tmp_path, LIMIT, "a"), range(30))
    assert misses(DocumentCache(tmp_path, LIMIT, "b"), [50, 51, 52] * 2) == 3
    misses(DocumentCache(tmp_path, LIMIT // 2, "b"), range(60, 90))
    assert size(tmp_path) <= LIMIT // 2


def test_a_damaged_entry_is_fetched_again(tmp_path):
    misses(DocumentCache(tmp_path, LIMIT, "a"), [3])
    (file,) = tmp_path.iterdir()
    three = b"\0\0@@"  # as a float32
    file.write_bytes(file.read_bytes().replace(three, b"\0\1@@", 1))
    assert misses(DocumentCache(tmp_path, LIMIT, "a"), [3, 3]) == 1
