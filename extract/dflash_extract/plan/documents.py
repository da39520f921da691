"""Tokenising all the data into a corpus, whose tokens lie in a spool."""

import hashlib
import json
from array import array
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xxhash

from dflash_extract.chat.encoder import Encoder
from dflash_extract.chat.pool import encode_and_tally
from dflash_extract.chat.tally import tallying
from dflash_extract.inputs.files import read_rows
from dflash_extract.inputs.sources import DataFile
from dflash_extract.plan.spool import Spool
from dflash_extract.settings import ExtractSettings
from dflash_extract.target.pretrained import PretrainedTarget
from dflash_shared.errors import DFlashError
from dflash_shared.store.layout import ANSWER, DOCUMENT, Source
from dflash_shared.terminal import note

# In the spool, a document is its token ids and then its loss mask.
_ID_BYTES = 4
_MASK_BYTES = 1
_MOST_SOURCES = 10_000


@dataclass(frozen=True)
class Corpus:
    """Documents end to end, in the order of the files."""

    spool: Spool
    index: np.ndarray  # a `layout.DOCUMENT` for each document; `start` counts the tokens before it
    answers: np.ndarray  # a `layout.ANSWER` for each run of supervised tokens
    families: np.ndarray  # for each document, the hash of the last one that its row gave
    sources: list[Source]
    token_counts: np.ndarray  # [vocabulary]
    digest: str  # of all the tokens and masks
    tally: dict[str, Any]  # how many rows were read, left out or changed

    def tokens(self, document: np.void) -> np.ndarray:
        return np.frombuffer(self.token_bytes(document, 0, int(document["length"])), "<i4")

    def token_bytes(self, document: np.void, begin: int, end: int) -> bytes:
        """Return the ids between two positions, as far as the document reaches."""
        count = max(0, min(end, int(document["length"])) - begin)
        return self.spool.read(_spool_offset(document) + _ID_BYTES * begin, _ID_BYTES * count)

    def loss_mask(self, document: np.void) -> np.ndarray:
        length = int(document["length"])
        offset = _spool_offset(document) + _ID_BYTES * length
        return np.frombuffer(self.spool.read(offset, _MASK_BYTES * length), bool)


class _Origin(NamedTuple):
    """What tells one source from another."""

    file: str
    unit: str
    sampling_json: str
    name: str


def read_corpus(
    files: Sequence[DataFile],
    pretrained: PretrainedTarget,
    settings: ExtractSettings,
    spool: Spool,
    stored_hashes: Container[int],
) -> Corpus:
    """Tokenise the files into `spool`, leaving out the documents that the store has already."""
    # Flat arrays of int64 take far less memory than lists would for millions of documents.
    index = array("q")
    answers = array("q")
    families = array("q")
    source_numbers: dict[_Origin, int] = {}
    names: set[str] = set()
    token_counts = np.zeros(pretrained.vocab_size, np.int64)
    digest = hashlib.sha256()
    start = 0
    already_stored = 0
    encoder = Encoder(pretrained, settings, settings.max_length)
    with tallying(settings, files) as tally:
        for encoded in encode_and_tally(read_rows(files, settings), encoder, Encoder.documents, tally):
            row = encoded.row
            hashes = [hashlib.sha256(document.ids.tobytes()).digest() for document in encoded.documents]
            if hashes and all(_short_hash(token_hash) in stored_hashes for token_hash in hashes):
                tally.forgo(row)
            for document, token_hash in zip(encoded.documents, hashes, strict=True):
                short_hash = _short_hash(token_hash)
                if short_hash in stored_hashes:
                    already_stored += 1
                    continue
                tokens = document.ids
                mask = document.mask
                spool.write(tokens.tobytes() + mask.tobytes())
                np.add.at(token_counts, tokens, 1)
                digest.update(token_hash + mask.tobytes())

                origin = _Origin(row.file, row.unit, json.dumps(encoded.sampling), encoded.source)
                source = source_numbers.setdefault(origin, len(source_numbers))
                names.add(encoded.source)
                _require_few_names(names, settings)
                supervised = int(np.count_nonzero(mask))
                anchors = int(np.count_nonzero(mask[:-1] & mask[1:]))  # an anchor and its next token are supervised
                opening = _short_hash(encoded.opening or token_hash)
                index.extend((start, len(tokens), supervised, anchors, source, row.number, short_hash, 0, 0, opening))
                for answer in _answers(tokens, mask):
                    answers.extend((len(families), *answer))
                families.append(_short_hash(hashes[-1]))
                start += len(tokens)
        tally.conclude()
    spool.flush()

    _report_left_out(settings, kept=len(families), already_stored=already_stored)
    return Corpus(
        spool=spool,
        index=np.array(index, "<i8").view(DOCUMENT),
        answers=np.array(answers, "<i8").view(ANSWER),
        families=np.array(families),
        sources=[_source(origin, files) for origin in source_numbers],
        token_counts=token_counts,
        digest=digest.hexdigest(),
        tally=tally.facts(),
    )


def _answers(tokens: np.ndarray, mask: np.ndarray) -> Iterator[tuple[int, int, int]]:
    """Yield the begin, the end and the hash of each run of supervised tokens."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
    prefix = xxhash.xxh3_64()
    hashed = 0
    for begin, end in edges.reshape(-1, 2).tolist():
        prefix.update(tokens[hashed:end].tobytes())
        hashed = end
        yield begin, end, _short_hash(xxhash.xxh3_64_digest(prefix.digest(), seed=begin))


def _spool_offset(document: np.void) -> int:
    return (_ID_BYTES + _MASK_BYTES) * int(document["start"])


def _short_hash(digest: bytes) -> int:
    """The first 63 bits, which fit the index's signed 64-bit column."""
    return int.from_bytes(digest[:8]) >> 1


def _require_few_names(names: set[str], settings: ExtractSettings) -> None:
    if settings.source_column and len(names) > _MOST_SOURCES:
        raise DFlashError(
            f"--source-column {settings.source_column} has over {_MOST_SOURCES:,} values; name a column of categories"
        )


def _report_left_out(settings: ExtractSettings, *, kept: int, already_stored: int) -> None:
    """Refuse data that leaves no document, and mention any that the store has already."""
    data = ", ".join(settings.data)
    if not kept and already_stored:
        raise DFlashError(f"the store has every document of {data} already; give a file with new ones")
    if not kept:
        raise DFlashError(f"{data} has no supervised token within {settings.max_length} tokens; raise --max-length")
    if already_stored:
        note(f"{data}: documents left out for being in the store already: {already_stored:,}")


def _source(origin: _Origin, files: Sequence[DataFile]) -> Source:
    """A member of an archive is named ARCHIVE/MEMBER, and gets the archive's checksum."""
    holders = [file for file in files if origin.file == file.name or origin.file.startswith(f"{file.name}/")]
    sampling = json.loads(origin.sampling_json)
    return Source(
        name=origin.name,
        file=origin.file,
        unit=origin.unit,
        sha256=holders[0].sha256,
        commit=holders[0].commit,
        sampling=sampling,
    )
