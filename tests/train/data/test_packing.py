"""Which documents share a packed sequence, epoch after epoch."""

from types import SimpleNamespace

import numpy as np
import pytest

from dflash_shared.store.layout import DOCUMENT
from dflash_train.data.batches import SequenceOrder
from dflash_train.settings import TrainSettings


@pytest.mark.parametrize("seed", range(10))
def test_each_epoch_packs_every_usable_document_once_within_the_limits(seed):
    generator = np.random.default_rng(seed)
    index = np.zeros(300, DOCUMENT)
    index["length"], index["anchors"] = generator.integers(2, 101, 300), generator.integers(0, 9, 300)
    settings = TrainSettings(store="s", out="o", seed=seed, token_budget=100, max_batch_size=1 + seed % 5)
    selection = SimpleNamespace(index=index, chosen=np.flatnonzero(index["anchors"]), is_mixed=False)
    order = SequenceOrder(selection, settings)
    ends = [0, order.sequences_in(1), order.sequences_in(2)]
    epochs = [[order.documents(number) for number in range(*ends[n : n + 2])] for n in (0, 1)]
    for rows in epochs:
        assert sorted(each for row in rows for each in row) == np.flatnonzero(index["anchors"]).tolist()
        assert all(index["length"][row].sum() <= 100 and len(row) <= settings.max_batch_size for row in rows)
    assert epochs[0] != epochs[1]
    assert order.documents(3) == epochs[0][3]
    assert SequenceOrder(selection, settings).documents(ends[1] + 3) == epochs[1][3]
