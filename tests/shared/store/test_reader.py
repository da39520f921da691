import json
import math

import pytest

from dflash_extract.write.arrays import manifest_file
from dflash_shared import DFlashError
from dflash_shared.store import records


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
