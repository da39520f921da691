"""Reading several documents at once."""

import threading

import torch

from dflash_shared import open_store
from dflash_shared.store.part import Part


def test_a_folders_documents_are_read_side_by_side_and_come_back_in_order(store, monkeypatch):
    indices = [9, 2, 30, 5, 17, 0, 11, 4]
    expected = [store.read("train", index, store.layers) for index in indices]
    all_under_way, rows = threading.Barrier(len(indices), timeout=30), Part.rows

    def rows_when_all_are_asked_for(*arguments):
        all_under_way.wait()
        return rows(*arguments)

    monkeypatch.setattr(Part, "rows", rows_when_all_are_asked_for)
    got = open_store(store.path).read_many("train", indices, store.layers)
    for document, alone in zip(got, expected, strict=True):
        assert torch.equal(document.tokens, alone.tokens)
        assert torch.equal(document.hidden, alone.hidden)
