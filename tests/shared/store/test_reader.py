import json
import math
import threading

import pytest
import torch

from dflash_extract.write.arrays import manifest_file
from dflash_shared import DFlashError, open_store
from dflash_shared.store import records
from dflash_shared.store.part import Part


def test_a_folders_documents_are_read_side_by_side_and_come_back_in_order(store, monkeypatch):
    indices = [9, 2, 30, 5, 17, 0, 11, 4]
    expected = [store.read("train", index, store.layers) for index in indices]
    all_under_way = threading.Barrier(len(indices), timeout=30)
    rows = Part.read_range

    def rows_when_all_are_asked_for(*arguments):
        all_under_way.wait()
        return rows(*arguments)

    monkeypatch.setattr(Part, "read_range", rows_when_all_are_asked_for)
    got = open_store(store.path).read_many("train", indices, store.layers)
    for document, alone in zip(got, expected, strict=True):
        assert torch.equal(document.tokens, alone.tokens)
        assert torch.equal(document.hidden, alone.hidden)


def test_an_id_that_the_store_never_had_is_refused(store):
    assert store.as_of(store.manifest.id).ids == store.as_of("").ids == [store.manifest.id]
    with pytest.raises(DFlashError, match="never had the id 0123"):
        store.as_of("0123")


def test_a_manifest_and_a_record_are_strict_json(store):
    manifest = store.manifest.model_copy(update={"target_config": {"time_step_limit": [0.0, math.inf]}})
    written = json.loads(manifest_file(manifest), parse_constant=pytest.fail)
    assert written["attributes"]["dflash"]["target_config"] == {"time_step_limit": [0.0, None]}
    with pytest.raises(ValueError, match="JSON"):
        records.seal({"bytes": math.nan})


def test_a_slice_of_a_store_can_be_looped_over_again_and_sliced(store):
    some = store[2:12]
    assert [[document.index for document in some] for _ in range(2)] == [list(range(2, 12))] * 2
    assert len(some) == 10 and some[-1].index == 11 and [document.index for document in some[::4]] == [2, 6, 10]
    assert [next(some).index, next(some).index] == [2, 3]
    assert [[document.index for document in some] for _ in range(2)] == [list(range(4, 12))] * 2


def test_a_store_counts_through_both_splits(store):
    for split in ("train", "val", "all"):
        assert [(document.split, document.index) for document in store.documents(split)] == store.document_ids(split)
    assert (store[-1].split, store[-1].index) == store.document_ids("val")[-1]
    with pytest.raises(IndexError):
        store[len(store)]
