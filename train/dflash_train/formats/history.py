"""What a drafter has been trained on: the stages of its lineage, and the hashes of their documents."""

from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

import numpy as np
from pydantic import BaseModel

from dflash_shared.storage.location import Location
from dflash_shared.store.layout import Manifest
from dflash_shared.store.records import checksum
from dflash_shared.terminal import note
from dflash_train.data.selection import Selection

DOCUMENTS_FILE = "documents.bin"  # a line with a checksum, then int64s: `unhashed_stages`, and the hashes


class DataInfo(BaseModel):
    """What the model card says about the training data. The run keeps it, so that an export needs no store."""

    files: list[str]
    documents: int
    tokens: int
    codec: str
    own_answers: bool  # whether the target itself generated all the answers
    # An earlier release recorded neither of these.
    longest_document: int | None = None
    shares: dict[str, float] = {}  # of the supervised tokens, by source

    @classmethod
    def from_selection(cls, selection: Selection) -> "DataInfo":
        manifests = [store.manifest for store in selection.stores]
        shares = {source.name: source.share for source in selection.sources}
        sources = [source for manifest in manifests for source in manifest.sources if source.source_name in shares]
        # The fingerprints of the models, and None where that is not known.
        answered_by = {(source.sampling or {}).get("weights") for source in sources}
        lengths = selection.index["length"][selection.chosen]
        return cls(
            files=list(dict.fromkeys(PurePosixPath(source.file).name for source in sources)),  # each once, in order
            documents=len(lengths),
            tokens=int(lengths.sum()),
            codec=" and ".join(dict.fromkeys(map(_codec_in_words, manifests))),
            own_answers=answered_by == {manifests[0].target.fingerprint},
            longest_document=int(lengths.max()),
            shares=shares,
        )


def _codec_in_words(manifest: Manifest) -> str:
    codec_id = manifest.splits["train"].codec
    bits = manifest.settings.get("bits")
    return f"{codec_id} at {bits:g} bits a value" if bits else codec_id


class Stage(BaseModel):
    """One run in a drafter's lineage."""

    init: str | None  # its `--init`
    after_step: int  # of the stage before, if it went on from a checkpoint of that; otherwise 0
    last_step: int
    store_ids: list[str]
    data: DataInfo | None


@dataclass(frozen=True)
class History:
    """All that a drafter's files say of its training. Another trainer's say nothing."""

    stages: list[Stage] = field(default_factory=list)  # the earliest first
    documents: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))  # the hashes that are known
    unhashed_stages: int = 0  # how many of the first stages have none among those, as an export has none

    @classmethod
    def without_documents(cls, stages: list[Stage]) -> "History":
        return cls(stages, unhashed_stages=len(stages))


def read_history(run: Path, stages: list[Stage]) -> History:
    content = Location(run).read(DOCUMENTS_FILE)
    if content is None:
        return History.without_documents(stages)
    expected, _, payload = content.partition(b"\n")
    if checksum(payload).encode() != expected:
        note(f"warning: {run / DOCUMENTS_FILE} is damaged, so the run's documents are known only by their store")
        return History.without_documents(stages)
    numbers = np.frombuffer(payload, "<i8")
    return History(stages, numbers[1:], int(numbers[0]))


def write_documents(run: Path, selection: Selection, earlier: History) -> None:
    """Record the documents of this run and of the stages before it."""
    hashes = np.union1d(selection.index["hash"][selection.chosen], earlier.documents)
    content = np.array([earlier.unhashed_stages], "<i8").tobytes() + hashes.astype("<i8").tobytes()
    Location(run).write(DOCUMENTS_FILE, checksum(content).encode() + b"\n" + content)
