"""Tokenising all the data into a corpus, whose tokens lie in a spool."""

import hashlib
import json
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dflash_extract.chat.encoder import Encoder
from dflash_extract.chat.pool import encode_and_tally
from dflash_extract.chat.tally import tallying
from dflash_extract.inputs.files import read_rows
from dflash_extract.inputs.sources import DataFile
from dflash_extract.plan.spool import Spool
from dflash_extract.plan.stored import HELD_OUT, StoredDocuments, content_hash
from dflash_extract.settings import ExtractSettings
from dflash_extract.target.pretrained import PretrainedTarget
from dflash_shared.errors import DFlashError
from dflash_shared.store.conversations import answers_in, short_hash
from dflash_shared.store.layout import ANSWER, COPY, DOCUMENT, Source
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
    prompts: np.ndarray  # for each answer, the hash of its prompt
    rows: np.ndarray  # for each document, the number of the row that gave it
    copies: np.ndarray  # a `layout.COPY` for each document that the store has under another source
    sources: list[Source]
    token_counts: np.ndarray  # [vocabulary]
    digest: str  # of all the tokens, masks, openings and sources' names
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
    stored: StoredDocuments,
) -> Corpus:
    """Tokenise the files into `spool`, leaving out the documents that the store has already."""
    # Flat arrays of int64 take far less memory than lists would for millions of documents.
    index = array("q")
    answers = array("q")
    prompts = array("q")
    rows = array("q")
    copies = array("q")
    source_numbers: dict[_Origin, int] = {}
    names: set[str] = set()
    token_counts = np.zeros(pretrained.vocab_size, np.int64)
    digest = hashlib.sha256()
    start = 0
    already_stored = 0
    encoder = Encoder(pretrained, settings, settings.max_length)
    with tallying(settings, files) as tally:
        for encoded in encode_and_tally(read_rows(files, settings), encoder, Encoder.documents, tally):
            if encoded.fault:
                continue
            row = encoded.row
            origin = _Origin(row.file, row.unit, json.dumps(encoded.sampling), encoded.source)
            documents_before = len(rows)
            for tokens, mask in ((document.ids, document.mask) for document in encoded.documents):
                token_hash = short_hash(hashlib.sha256(tokens.tobytes()).digest())
                found = list(answers_in(tokens, mask))
                content = content_hash(token_hash, [answer_hash for _, _, answer_hash, _ in found])
                original = stored.in_another_source(encoded.source, content)
                if original == HELD_OUT or stored.take(encoded.source, content):
                    already_stored += 1
                    continue
                source = source_numbers.setdefault(origin, len(source_numbers))
                names.add(encoded.source)
                _require_few_names(names, settings)
                opening = short_hash(encoded.opening) if encoded.opening else token_hash
                digest.update(json.dumps([content, opening, encoded.source]).encode())
                if original is not None:
                    already_stored += 1
                    copies.extend((original, source))
                    continue

                spool.write(tokens.tobytes() + mask.tobytes())
                np.add.at(token_counts, tokens, 1)
                supervised = int(np.count_nonzero(mask))
                anchors = supervised - len(found)  # an anchor and its next token are supervised
                index.extend((start, len(tokens), supervised, anchors, source, row.number, token_hash, 0, 0, opening))
                for *answer, prompt in found:
                    answers.extend((len(rows), *answer))
                    prompts.append(prompt)
                rows.append(tally.rows)
                start += len(tokens)
            if len(rows) == documents_before:
                tally.forgo(row)
        tally.conclude()
    spool.flush()

    files_by_name = {file.name: file for file in files}
    _report_left_out(settings, kept=len(rows), already_stored=already_stored)
    return Corpus(
        spool=spool,
        index=np.array(index, "<i8").view(DOCUMENT),
        answers=np.array(answers, "<i8").view(ANSWER),
        prompts=np.array(prompts, "<i8"),
        rows=np.array(rows, "<i8"),
        copies=np.array(copies, "<i8").view(COPY),
        sources=[_source(origin, files_by_name) for origin in source_numbers],
        token_counts=token_counts,
        digest=digest.hexdigest(),
        tally=tally.facts(),
    )


def _spool_offset(document: np.void) -> int:
    return (_ID_BYTES + _MASK_BYTES) * int(document["start"])


def _require_few_names(names: set[str], settings: ExtractSettings) -> None:
    if settings.source_column and len(names) > _MOST_SOURCES:
        raise DFlashError(
            f"--source-column {settings.source_column} has over {_MOST_SOURCES:,} values; name a column of categories"
        )


def _report_left_out(settings: ExtractSettings, *, kept: int, already_stored: int) -> None:
    """Refuse data that leaves no document, and mention any that the store has already."""
    data = ", ".join(settings.data)
    if not kept:
        raise DFlashError(f"the store has every document of {data} already; give a file with new ones")
    if already_stored:
        note(f"{data}: documents left out for being in the store already: {already_stored:,}")


def _source(origin: _Origin, files: dict[str, DataFile]) -> Source:
    """A member of an archive is named ARCHIVE/MEMBER, and gets the archive's checksum."""
    file = files.get(origin.file) or next(files[name] for name in files if origin.file.startswith(f"{name}/"))
    sampling = json.loads(origin.sampling_json)
    return Source(
        name=origin.name,
        file=origin.file,
        unit=origin.unit,
        sha256=file.sha256,
        commit=file.commit,
        given_name=file.entry.name if file.entry and file.entry.is_named else None,
        sampling=sampling,
    )
