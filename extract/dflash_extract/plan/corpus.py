"""Tokenises all the data into a corpus, and recognises the documents that the store has already.

The tokens wait in a temporary file, since two billion do not belong in memory. A corpus also has the records that the
store holds, and those that `--sample` leaves for later. Conversations and the split are found among them all, and so
come out the same as in one extraction.
"""

import hashlib
import json
import tempfile
from array import array
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dflash_extract.conversations.fields import Unread
from dflash_extract.inputs.files import draw_records
from dflash_extract.inputs.sources import DataFile
from dflash_extract.plan.request import Request
from dflash_extract.tokenise.counts import counting_records
from dflash_extract.tokenise.encoder import Encoder
from dflash_extract.tokenise.pool import encode_and_count
from dflash_shared.conversations import answers_in, short_hash
from dflash_shared.errors import DFlashError, accessing
from dflash_shared.store.layout import ANSWER, DOCUMENT, SPLITS, Source
from dflash_shared.store.part import Part
from dflash_shared.store.reader import Store

NEW = -2  # see `_match_stored`
STORED = -1

# In the spool, a document is its token ids and then its loss mask.
_ID_BYTES = 4
_MASK_BYTES = 1
_MOST_SOURCES = 10_000
_MOST_DISPLACED = 0.1  # of a file's records, that may have the usual column in place of an inherited one
_SAMPLE_POOL = 100_000  # records among which a sample is split; in more, the cap would leave it little to validate on


class Spool:
    """A file in `folder` that has no name, so that not even a kill leaves it behind. Its errors name the folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        with accessing("write the tokens to a temporary file in", folder):
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115

    def write(self, content: bytes) -> None:
        with accessing("write the tokens to a temporary file in", self._folder):
            self._file.write(content)

    def flush(self) -> None:
        with accessing("write the tokens to a temporary file in", self._folder):
            self._file.flush()

    def read(self, offset: int, size: int) -> bytes:
        with accessing("read the tokens from a temporary file in", self._folder):
            self._file.seek(offset)
            return self._file.read(size)

    def close(self) -> None:
        with suppress(OSError):  # it tries a failed write once more, and nobody needs those bytes now
            self._file.close()


@dataclass(frozen=True)
class Corpus:
    """Documents end to end, in the order of the files."""

    spool: Spool
    index: np.ndarray  # a `layout.DOCUMENT` for each document; `start` counts the tokens before it
    answers: np.ndarray  # a `layout.ANSWER` for each run of supervised tokens
    links: np.ndarray  # for each answer, the hashes of its prompt and its exchange
    records: np.ndarray  # for each document, the number of the record that gave it
    draws: np.ndarray  # for each document, its record's place in the draw of `--sample`, or else 0
    matches: np.ndarray  # for each document, what `_match_stored` says
    sources: list[Source]
    digest: str  # of all the tokens, masks, openings and sources' names, and of the draws and matches
    summary: dict[str, Any]  # how many records were read, left out or changed
    stop_ids: list[int]  # the checkpoint's stop tokens, then the chat template's end of turn if it is not among them

    def tokens(self, document: np.void) -> np.ndarray:
        return np.frombuffer(self.token_bytes(document, 0, int(document["length"])), "<i4")

    def token_bytes(self, document: np.void, begin: int, end: int) -> bytes:
        """Return the ids between two positions, as far as the document reaches."""
        offset = (_ID_BYTES + _MASK_BYTES) * int(document["start"]) + _ID_BYTES * begin
        return self.spool.read(offset, _ID_BYTES * max(0, min(end, int(document["length"])) - begin))

    def loss_mask(self, document: np.void) -> np.ndarray:
        length = int(document["length"])
        offset = (_ID_BYTES + _MASK_BYTES) * int(document["start"]) + _ID_BYTES * length
        return np.frombuffer(self.spool.read(offset, _MASK_BYTES * length), bool)


def read_corpus(request: Request, spool: Spool, earlier: Sequence[Part]) -> Corpus:
    """Tokenise the request's files into `spool`. `earlier` are the parts that the store has."""
    settings = request.settings
    # Flat arrays of int64 take far less memory than lists would for millions of documents.
    index, answers, links, records = array("q"), array("q"), array("q"), array("q")
    source_numbers: dict[tuple[str, str, str, str], int] = {}  # by the arguments of `_source`
    names: set[str] = set()
    records_by_file: Counter[str] = Counter()
    displaced: Counter[tuple[str, str, str]] = Counter()
    start = 0
    encoder = Encoder(request.pretrained, settings, settings.max_length)
    with counting_records(settings, request.files) as summary:
        are_all_named = all(file.entry and file.entry.is_named for file in request.files)
        summary.needs_source_column = "source_column" not in request.inherited or not are_all_named
        inputs, draws = draw_records(request.files, settings, _SAMPLE_POOL if 0 < settings.val_fraction < 1 else 0)
        is_drawn = None if draws is None else draws < settings.sample
        for number, encoded in enumerate(encode_and_count(inputs, encoder, Encoder.documents, summary, is_drawn)):
            record = encoded.row
            records_by_file[record.file] += 1
            for warning in encoded.remarks:
                if isinstance(warning, Unread) and warning.displaced_by and "columns" in request.inherited:
                    displaced[record.file, warning.displaced_by, warning.pattern] += 1
            if encoded.fault:
                continue

            origin = (record.file, record.unit, json.dumps(encoded.sampling), encoded.source)
            source = source_numbers.setdefault(origin, len(source_numbers))
            for ids, mask in ((document.ids, document.mask) for document in encoded.documents):
                spool.write(ids.tobytes() + mask.tobytes())
                ids_hash = short_hash(hashlib.sha256(ids.tobytes()).digest())
                opening = short_hash(encoded.opening) if encoded.opening else ids_hash
                found = list(answers_in(ids, mask, request.pretrained.stop_ids))
                supervised = int(np.count_nonzero(mask))
                anchors = supervised - len(found)  # an anchor and its next token are supervised
                index.extend((start, len(ids), supervised, anchors, source, record.number, ids_hash, 0, 0, opening))
                for *answer, prompt, exchange in found:
                    answers.extend((len(records), *answer))
                    links.extend((prompt, exchange))
                records.append(number)
                start += len(ids)

            if settings.source_column and (is_drawn is None or is_drawn[number]):
                names.add(encoded.source)
                if len(names) > _MOST_SOURCES:
                    raise DFlashError(
                        f"--source-column {settings.source_column} has over {_MOST_SOURCES:,} values; "
                        "name a column of categories"
                    )
        _require_inherited_columns(displaced, records_by_file)

        files_by_name = {file.name: file for file in request.files}
        sources = [_source(*origin, files_by_name) for origin in source_numbers]
        documents = np.frombuffer(index, DOCUMENT)
        contents = _content_hashes(documents, np.frombuffer(answers, ANSWER))
        source_names = [sources[source].source_name for source in documents["source"].tolist()]
        draws = np.zeros(len(records), "<i8") if draws is None else draws[records]
        matches = np.full(len(documents), NEW, "<i8")
        if earlier:
            store = Store(list(earlier))
            matches = _match_stored(store, source_names, contents, draws.argsort(kind="stable"))
            if not settings.source_column:
                _require_names_for_copies(store, sources, documents["source"], matches)
        with_new = {sources[source].file for source in np.unique(documents["source"][matches == NEW])}
        summary.mark_unused({source.file for source in sources} - with_new)
        summary.report_and_raise()
    spool.flush()

    digest = hashlib.sha256(json.dumps(source_names).encode())
    digest.update(np.stack([contents, documents["opening"], draws, matches]).tobytes())
    return Corpus(
        spool=spool,
        index=documents,
        answers=np.frombuffer(answers, ANSWER),
        links=np.frombuffer(links, "<i8").reshape(-1, 2),
        records=np.frombuffer(records, "<i8"),
        draws=draws,
        matches=matches,
        sources=sources,
        digest=digest.hexdigest(),
        summary=summary.facts(),
        stop_ids=encoder.turn_ends.stop_ids,
    )


def _source(path: str, unit: str, sampling_json: str, name: str, files: dict[str, DataFile]) -> Source:
    """A member of an archive is named ARCHIVE/MEMBER, and gets the archive's checksum."""
    file = files.get(path) or next(files[archive] for archive in files if path.startswith(f"{archive}/"))
    return Source(
        name=name,
        file=path,
        unit=unit,
        sha256=file.sha256,
        commit=file.commit,
        given_name=file.entry.name if file.entry and file.entry.is_named else None,
        sampling=json.loads(sampling_json),
    )


def _content_hashes(documents: np.ndarray, answers: np.ndarray) -> np.ndarray:
    """Two documents are the same if their tokens and their answers are."""
    contents = documents["hash"].copy()
    np.add.at(contents, answers["document"], answers["hash"])  # the sums wrap around
    return contents


def _match_stored(store: Store, sources: Sequence[str], contents: np.ndarray, order: np.ndarray) -> np.ndarray:
    """For each document, return `NEW`, `STORED`, or the index of a training document that only other sources have.

    A stored document accounts for one of the same source and content: the first in `order`.
    """
    matches = np.full(len(contents), NEW, "<i8")
    names = [source.source_name for source in store.manifest.sources]
    stored = {split: _content_hashes(store.index(split), store.answers(split)).tolist() for split in SPLITS}
    unmatched = Counter((names[source], stored["train"][number]) for number, source in store.copies().tolist())
    for split, hashes in stored.items():
        unmatched.update(zip((names[source] for source in store.index(split)["source"]), hashes, strict=True))
    elsewhere = {content: number for number, content in enumerate(stored["train"])}
    elsewhere |= dict.fromkeys(stored["val"], STORED)

    for document, content in zip(order.tolist(), contents[order].tolist(), strict=True):
        key = (sources[document], content)
        if key not in unmatched:
            matches[document] = elsewhere.get(content, NEW)
        elif unmatched[key]:
            unmatched[key] -= 1
            matches[document] = STORED
    return matches


def _require_names_for_copies(store: Store, sources: list[Source], numbers: np.ndarray, matches: np.ndarray) -> None:
    """Refuse to repeat a named source's documents under a file's name, which would get them past `--mix NAME=0`."""
    pairs = np.stack([numbers[matches >= 0], store.index("train")["source"][matches[matches >= 0]]], axis=1)
    for new, old in np.unique(pairs, axis=0).tolist():
        file, name = sources[new].file, store.manifest.sources[old].given_name
        if name and not sources[new].given_name:
            raise DFlashError(
                f"{file} repeats documents of the source {name}; give it as --data {name}={file}, or with another name"
            )


def _require_inherited_columns(displaced: Counter[tuple[str, str, str]], records_by_file: Counter[str]) -> None:
    """Refuse a file that has the usual column where the store's `--columns` names another. Either may be meant."""
    for (file, mapping, column), count in displaced.items():
        if count > _MOST_DISPLACED * records_by_file[file]:
            raise DFlashError(
                f'{file} has "{column}" in {count:,} records that lack the column of the store\'s --columns {mapping}; '
                "give --columns for this data, or --columns '' for the usual names"
            )
