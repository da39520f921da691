"""Packing and prefetching."""

import threading

import numpy as np
import pytest

from dflash_shared.store.layout import DOCUMENT
from dflash_train.data.packing import RowOrder
from dflash_train.data.prefetch import prefetch
from dflash_train.settings import TrainSettings


@pytest.mark.parametrize("seed", range(10))
def test_each_epoch_packs_every_usable_document_once_within_the_limits(seed):
    generator = np.random.default_rng(seed)
    index = np.zeros(300, DOCUMENT)
    index["length"], index["anchors"] = generator.integers(2, 101, 300), generator.integers(0, 9, 300)
    settings = TrainSettings(store="s", out="o", seed=seed, token_budget=100, max_batch_size=1 + seed % 5)
    order = RowOrder(index, settings)
    ends = [0, order.rows_in(1), order.rows_in(2)]
    epochs = [[order.row(number) for number in range(*ends[n : n + 2])] for n in (0, 1)]
    for rows in epochs:
        assert sorted(each for row in rows for each in row) == np.flatnonzero(index["anchors"]).tolist()
        assert all(index["length"][row].sum() <= 100 and len(row) <= settings.max_batch_size for row in rows)
    assert epochs[0] != epochs[1]
    assert order.row(3) == epochs[0][3] and RowOrder(index, settings).row(ends[1] + 3) == epochs[1][3]


@pytest.mark.parametrize("depth", [0, 1, 3])
def test_the_prefetcher_reads_ahead_in_the_background_up_to_its_bound(depth):
    started = [threading.Event() for _ in range(20)]

    def load(step):
        started[step].set()
        return step * 2

    fetching = prefetch(load, range(20), depth)
    assert next(fetching).value == 0
    assert started[depth].wait(30)
    assert not started[depth + 1].wait(0.05)
    assert [each.value for each in fetching] == list(range(2, 40, 2))


def test_a_readers_error_surfaces_at_its_step_and_ends_the_thread():
    fetching = prefetch(lambda step: 1 / (2 - step), range(9), 4)
    assert [next(fetching).value, next(fetching).value] == [0.5, 1]
    with pytest.raises(ZeroDivisionError):
        next(fetching)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("prefetch")]
