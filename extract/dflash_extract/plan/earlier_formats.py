"""What a repair or an append must know about parts of formats 1 and 2. Nothing here reads or writes a file.

Other rules chose such a part's documents and its split. So a repair takes that choice from the part's own indexes.
"""

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from dflash_shared.errors import DFlashError
from dflash_shared.store.layout import SPLITS, Manifest, Source

_FORMAT_1_COLUMNS = 7


def is_earlier(manifest: Manifest) -> bool:
    return manifest.format_version < 3


def can_share_prefixes(manifest: Manifest) -> bool:
    return manifest.format_version > 1


def given_name(manifest: Manifest, source: Source) -> str | None:
    """Return the NAME of a source's `--data NAME=PATH`. Earlier formats do not say whether a name was given."""
    is_implied = is_earlier(manifest) and not manifest.settings.get("source_column")
    return source.name if is_implied else source.given_name


def stored_split(
    hashes: np.ndarray, indexes: dict[str, np.ndarray], earlier: list[np.ndarray], part: object
) -> dict[str, np.ndarray]:
    """Return which of the documents with these hashes are in each split. One lost index follows from the other.

    indexes: the part's intact ones, by split. earlier: those of the parts before it.
    """
    if not indexes:
        raise _beyond_repair(part)
    is_elsewhere = np.isin(hashes, np.concatenate([index["hash"] for index in (*earlier, *indexes.values())]))
    is_member = {split: np.isin(hashes, index["hash"]) for split, index in indexes.items()}
    return {split: np.flatnonzero(is_member.get(split, ~is_elsewhere)) for split in SPLITS}


def require_same_places(stored: dict[str, np.ndarray], planned: dict[str, np.ndarray], part: object) -> None:
    """Without the plan's record, only the stored indexes can show that the planned ones fit the stored states."""
    columns = ["start", "hash", "supervised", "borrowed"]
    for split, index in planned.items():
        if split not in stored or not np.array_equal(stored[split][columns], index[columns]):
            raise _beyond_repair(part)


def document_tables(documents: np.ndarray) -> list[np.ndarray]:
    """Return a split's index in the forms that earlier formats may have. A repair takes the one with its checksum."""
    without_openings = documents.copy()  # in format 2, only conversations of messages had an opening
    without_openings["opening"] = documents["hash"]
    return [without_openings, structured_to_unstructured(documents)[:, :_FORMAT_1_COLUMNS]]


def _beyond_repair(part: object) -> DFlashError:
    return DFlashError(
        f"{part} is of an earlier format, and too little of its plan is left; "
        "repair it with the release that wrote it, or extract it anew"
    )
