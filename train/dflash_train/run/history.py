"""What a drafter has been trained on, through `--init` and `--from-checkpoint` too.

A run stores hashes of the conversations and answers that it and its earlier stages trained on and held out. With
those, `eval` and later runs keep training data out of validation, and validation data out of training.
"""

from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

import numpy as np
from pydantic import BaseModel

from dflash_shared.storage.location import Location
from dflash_shared.store.layout import Manifest
from dflash_shared.store.records import checksum
from dflash_shared.terminal import note
from dflash_train.data.selection import Selection

# Both files have a line with a checksum, and then int64s.
DOCUMENTS_FILE = "documents.bin"  # `unhashed_stages`, and then `trained`
HELD_OUT_FILE = "held_out.bin"


class DataInfo(BaseModel):
    """What the model card says about the training data. The run keeps it, so that an export needs no store."""

    files: list[str]
    documents: int
    tokens: int
    codec: str
    own_answers: bool  # whether the target itself generated all the answers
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
    """One of the runs that trained a drafter."""

    init: str | None  # its `--init`
    after_step: int  # of the stage before, if it continued a checkpoint of that; otherwise 0
    last_step: int
    store_ids: list[str]
    data: DataInfo | None


@dataclass(frozen=True)
class History:
    """All that a drafter's files say of its training. Another trainer's say nothing."""

    stages: list[Stage] = field(default_factory=list)  # the earliest first
    # The keys of conversations, and the hashes of answers or documents, sorted.
    trained: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    unhashed_stages: int = 0  # how many of the first stages have none among those, as an export has none
    held_out: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))  # by any of the stages

    @classmethod
    def without_documents(cls, stages: list[Stage]) -> "History":
        return cls(stages, unhashed_stages=len(stages))

    def has_trained_on(self, hashes: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.trained, hashes, "left") < np.searchsorted(self.trained, hashes, "right")


def read_history(run: Path, stages: list[Stage]) -> History:
    trained = _read_hashes(run, DOCUMENTS_FILE, "its documents are known only by their store")
    held_out = _read_hashes(run, HELD_OUT_FILE, "what it held out is known only from the stores")
    return History(stages, trained[1:], int(trained[0]) if len(trained) else len(stages), held_out)


def write_history(run: Path, selection: Selection, earlier: History) -> None:
    """Record what this run and the stages before it train on and hold out. The last file marks both as written."""
    trained = np.sort(np.append(selection.trained_hashes(), earlier.trained))  # `np.unique` is far slower
    trained = np.append(earlier.unhashed_stages, trained[np.diff(trained, prepend=-1) != 0])
    for name, hashes in (HELD_OUT_FILE, selection.held_out), (DOCUMENTS_FILE, trained):
        content = hashes.astype("<i8").tobytes()
        Location(run).write(name, checksum(content).encode() + b"\n" + content)


def _read_hashes(run: Path, name: str, consequence: str) -> np.ndarray:
    content = Location(run).read(name)
    expected, _, payload = (content or b"").partition(b"\n")
    if checksum(payload).encode() == expected:
        return np.frombuffer(payload, "<i8")
    if content is not None:
        note(f"warning: {run / name} is damaged, so {consequence}")
    return np.empty(0, np.int64)
