"""Planning a part of format 1 or 2 again, to repair it. Other rules chose its documents, so its own choice is taken."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from dflash_extract.plan.destination import Destination
from dflash_extract.plan.documents import Corpus
from dflash_extract.store.arrays import File, table_files
from dflash_extract.store.damage import intact_record
from dflash_shared.errors import DFlashError
from dflash_shared.store import chunks, layout, records
from dflash_shared.store.layout import Manifest
from dflash_shared.store.part import Part

_FORMAT_1_COLUMNS = 7


def split_members(corpus: Corpus, destination: Destination) -> dict[str, np.ndarray]:
    """As `splitting.split_members`. One split's damaged index follows from the other's."""
    hashes = corpus.index["hash"]
    earlier = [part.index(split)["hash"] for part in destination.earlier for split in layout.SPLITS]
    stored = {split: index["hash"] for split, index in _intact_indexes(destination).items()}
    if not stored:
        raise _beyond_repair(destination)
    others = np.concatenate([*earlier, *stored.values()])
    members = {
        split: np.flatnonzero(np.isin(hashes, stored[split]) if split in stored else ~np.isin(hashes, others))
        for split in layout.SPLITS
    }
    return members | {"copies": np.empty(0, np.int64)}


def require_same_places(destination: Destination, indexes: dict[str, np.ndarray]) -> None:
    """Without the plan's record, only the stored indexes can show that this plan fits the stored states."""
    stored = _intact_indexes(destination)
    columns = ["start", "hash", "supervised", "borrowed"]
    for split, index in indexes.items():
        if split not in stored or not np.array_equal(stored[split][columns], index[columns]):
            raise _beyond_repair(destination)


def index_files(manifest: Manifest, split: str, documents: np.ndarray, answers: np.ndarray) -> Iterator[File]:
    """Yield the split's tables as that format has them."""
    if manifest.format_version == 1:
        yield from table_files(f"{split}/documents", structured_to_unstructured(documents)[:, :_FORMAT_1_COLUMNS])
        return
    yield from table_files(f"{split}/answers", answers)
    yield from table_files(f"{split}/documents", documents)
    # In format 2 only rows of messages had an opening. A repair takes the version that its record lists.
    without_openings = documents.copy()
    without_openings["opening"] = documents["hash"]
    yield from table_files(f"{split}/documents", without_openings)


def _intact_indexes(destination: Destination) -> dict[str, np.ndarray]:
    """If the plan's record is lost, an index has only its own CRC to vouch for it."""
    location = destination.location
    assert destination.begun
    record = intact_record(location, records.PLAN)
    indexes = {}
    for split in layout.SPLITS:
        keys = (f"{split}/documents/{layout.NODE}", layout.shard_key(f"{split}/documents", 0, rank=2))
        stamps = record["files"] if record else {key: records.stamp(location.read(key) or b"") for key in keys}
        with suppress(records.Damage, *chunks.FAILURES):
            indexes[split] = Part(location, stored=layout.StoredManifest(destination.begun, stamps)).index(split)
    return indexes


def _beyond_repair(destination: Destination) -> DFlashError:
    return DFlashError(
        f"{destination.location} is of an earlier format, and too little of its plan is left; "
        "repair it with the release that wrote it, or extract it anew"
    )
