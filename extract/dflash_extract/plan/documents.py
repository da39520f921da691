"""All the data's documents, spooled to disk: two billion tokens do not belong in memory."""

import hashlib
import json
from array import array
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from dflash_extract.chat.pool import tallied_rows
from dflash_extract.chat.tally import tallying
from dflash_extract.inputs.sources import DataFile
from dflash_extract.settings import ExtractSettings
from dflash_extract.target.pretrained import PretrainedTarget
from dflash_shared.errors import DFlashError
from dflash_shared.store.layout import DOCUMENT, Source
from dflash_shared.terminal import note


@dataclass(frozen=True)
class Corpus:
    """Documents end to end, in the files' order."""

    spool: IO[bytes]  # each one's tokens, then its mask
    index: np.ndarray  # of layout.DOCUMENT
    families: np.ndarray  # for each document, the hash of the last one that its row gave
    sources: list[Source]
    token_counts: np.ndarray
    digest: str
    tally: dict[str, Any]

    def read(self, document: np.void) -> tuple[np.ndarray, np.ndarray]:
        """Its tokens and its loss mask."""
        length = int(document["length"])
        self.spool.seek(5 * int(document["start"]))
        return np.frombuffer(self.spool.read(4 * length), "<i4"), np.frombuffer(self.spool.read(length), bool)


def read_corpus(
    files: Sequence[DataFile],
    pretrained: PretrainedTarget,
    settings: ExtractSettings,
    spool: IO[bytes],
    stored: Container[int],
) -> Corpus:
    """stored: the hashes of documents that the store has already, which are left out."""
    index, families = array("q"), array("q")
    sources: dict[tuple[str, str, str], int] = {}
    counts = np.zeros(pretrained.vocab_size, np.int64)
    digest = hashlib.sha256()
    start = known = 0
    with tallying(settings) as tally:
        for encoded in tallied_rows(files, "documents", pretrained, settings, settings.max_length, tally):
            row, hashes = encoded.row, [hashlib.sha256(each.ids.tobytes()).digest() for each in encoded.documents]
            for document, token_hash in zip(encoded.documents, hashes, strict=True):
                tokens, mask = document.ids, document.mask
                short_hash, family = (int.from_bytes(each[:8]) >> 1 for each in (token_hash, hashes[-1]))
                if short_hash in stored:
                    known += 1
                    continue
                spool.write(tokens.tobytes() + mask.tobytes())
                np.add.at(counts, tokens, 1)
                digest.update(token_hash + mask.tobytes())
                source = sources.setdefault((row.file, row.unit, json.dumps(encoded.sampling)), len(sources))
                supervised, anchors = (int(np.count_nonzero(each)) for each in (mask, mask[:-1] & mask[1:]))
                index.extend((start, len(tokens), supervised, anchors, source, row.number, short_hash))
                families.append(family)
                start += len(tokens)
        tally.conclude()
    data = ", ".join(settings.data)
    if known and not index:
        raise DFlashError(f"the store has every document of {data} already; give a file with new ones")
    if not index:
        raise DFlashError(f"{data} has no supervised token within {settings.max_length} tokens; raise --max-length")
    if known:
        note(f"{data}: documents left out for being in the store already: {known:,}")
    return Corpus(
        spool=spool,
        index=np.array(index, "<i8").view(DOCUMENT),
        families=np.array(families),
        sources=[
            Source(file=name, unit=unit, sha256=_holder(files, name).sha256, sampling=json.loads(sampling))
            for name, unit, sampling in sources
        ],
        token_counts=counts,
        digest=digest.hexdigest(),
        tally=tally.facts(),
    )


def _holder(files: Sequence[DataFile], name: str) -> DataFile:
    """The file of that name, or the archive that it lies in."""
    return next(each for each in files if f"{name}/".startswith(f"{each.name}/"))
