import threading

import torch

from dflash_shared import Store, open_store
from dflash_shared.store.part import Part


def test_a_folders_documents_are_read_side_by_side_and_come_back_in_order(store, monkeypatch):
    indices = [9, 2, 30, 5, 17, 0, 11, 4]
    expected = [store.read("train", index, store.layers) for index in indices]
    all_under_way = threading.Barrier(len(indices), timeout=30)
    rows = Part.rows

    def rows_when_all_are_asked_for(*arguments):
        all_under_way.wait()
        return rows(*arguments)

    monkeypatch.setattr(Part, "rows", rows_when_all_are_asked_for)
    got = open_store(store.path).read_many("train", indices, store.layers)
    for document, alone in zip(got, expected, strict=True):
        assert torch.equal(document.tokens, alone.tokens)
        assert torch.equal(document.hidden, alone.hidden)


def test_the_released_names_of_methods_still_work():
    assert Store.members is Store.document_ids
    assert Store.spread is Store.mean_and_std
    assert Store.ends is Store.embedding_and_head
