"""Tokenising all the data into a corpus, whose tokens lie in a spool.

A corpus also has the rows that the store has already, and those that `--sample` leaves for later. Conversations and the
split are found among them all, and so come out the same as in one extraction.
"""

import hashlib
import json
from array import array
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dflash_extract.chat.encoder import Encoder
from dflash_extract.chat.pool import encode_and_tally
from dflash_extract.chat.reading import Unread
from dflash_extract.chat.tally import tallying
from dflash_extract.inputs.files import draw_rows
from dflash_extract.inputs.sources import DataFile
from dflash_extract.plan.request import Request
from dflash_extract.plan.spool import Spool
from dflash_extract.plan.stored import NEW, content_hashes, match_stored
from dflash_extract.settings import ExtractSettings
from dflash_shared.errors import DFlashError
from dflash_shared.store.conversations import answers_in, short_hash
from dflash_shared.store.layout import ANSWER, DOCUMENT, Source
from dflash_shared.store.part import Part
from dflash_shared.store.reader import Store

# In the spool, a document is its token ids and then its loss mask.
_ID_BYTES = 4
_MASK_BYTES = 1
_MOST_SOURCES = 10_000
_MOST_DISPLACED = 0.1  # of a file's rows; see `_require_inherited_columns`
_SAMPLE_POOL = 100_000  # rows among which a sample is split; in more, the cap would leave it little to validate on


@dataclass(frozen=True)
class Corpus:
    """Documents end to end, in the order of the files."""

    spool: Spool
    index: np.ndarray  # a `layout.DOCUMENT` for each document; `start` counts the tokens before it
    answers: np.ndarray  # a `layout.ANSWER` for each run of supervised tokens
    links: np.ndarray  # for each answer, the hashes of its prompt and its exchange
    rows: np.ndarray  # for each document, the number of the row that gave it
    draws: np.ndarray  # for each document, its row's place in the draw of `--sample`, or else 0
    matches: np.ndarray  # for each document, what `match_stored` says
    sources: list[Source]
    digest: str  # of all the tokens, masks, openings and sources' names, and of the draws and matches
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


def read_corpus(request: Request, spool: Spool, earlier: Sequence[Part]) -> Corpus:
    """Tokenise the request's files into `spool`. `earlier` are the parts that the store has."""
    settings = request.settings
    # Flat arrays of int64 take far less memory than lists would for millions of documents.
    index = array("q")
    answers = array("q")
    links = array("q")
    rows = array("q")
    source_numbers: dict[_Origin, int] = {}
    names: set[str] = set()
    rows_by_file: Counter[str] = Counter()
    displaced: Counter[tuple[str, str, str]] = Counter()
    start = 0
    encoder = Encoder(request.pretrained, settings, settings.max_length)
    with tallying(settings, request.files) as tally:
        tally.needs_source_column = "source_column" not in request.inherited or not all(map(_is_named, request.files))
        input_rows, draws = draw_rows(request.files, settings, _SAMPLE_POOL if 0 < settings.val_fraction < 1 else 0)
        is_drawn = None if draws is None else draws < settings.sample
        for number, encoded in enumerate(encode_and_tally(input_rows, encoder, Encoder.documents, tally, is_drawn)):
            row = encoded.row
            rows_by_file[row.file] += 1
            for remark in encoded.remarks:
                if isinstance(remark, Unread) and remark.displaced_by and "columns" in request.inherited:
                    displaced[row.file, remark.displaced_by, remark.pattern] += 1
            if encoded.fault:
                continue
            origin = _Origin(row.file, row.unit, json.dumps(encoded.sampling), encoded.source)
            source = source_numbers.setdefault(origin, len(source_numbers))
            for tokens, mask in ((document.ids, document.mask) for document in encoded.documents):
                spool.write(tokens.tobytes() + mask.tobytes())
                token_hash = short_hash(hashlib.sha256(tokens.tobytes()).digest())
                opening = short_hash(encoded.opening) if encoded.opening else token_hash
                found = list(answers_in(tokens, mask, request.pretrained.stop_ids))
                supervised = int(np.count_nonzero(mask))
                anchors = supervised - len(found)  # an anchor and its next token are supervised
                index.extend((start, len(tokens), supervised, anchors, source, row.number, token_hash, 0, 0, opening))
                for *answer, prompt, exchange in found:
                    answers.extend((len(rows), *answer))
                    links.extend((prompt, exchange))
                rows.append(number)
                start += len(tokens)
            if is_drawn is None or is_drawn[number]:
                names.add(encoded.source)
                _require_few_names(names, settings)
        _require_inherited_columns(displaced, rows_by_file)

        files_by_name = {file.name: file for file in request.files}
        sources = [_source(origin, files_by_name) for origin in source_numbers]
        documents = np.frombuffer(index, DOCUMENT)
        contents = content_hashes(documents, np.frombuffer(answers, ANSWER))
        source_names = [sources[source].source_name for source in documents["source"].tolist()]
        draws = np.zeros(len(rows), "<i8") if draws is None else draws[rows]
        matches = match_stored(earlier, source_names, contents, draws.argsort(kind="stable"))
        _require_names_for_copies(sources, documents["source"], matches, request, earlier)
        with_new = {sources[source].file for source in np.unique(documents["source"][matches == NEW])}
        tally.forgo_files({source.file for source in sources} - with_new)
        tally.conclude()
    spool.flush()

    digest = hashlib.sha256(json.dumps(source_names).encode())
    digest.update(np.stack([contents, documents["opening"], draws, matches]).tobytes())
    return Corpus(
        spool=spool,
        index=documents,
        answers=np.frombuffer(answers, ANSWER),
        links=np.frombuffer(links, "<i8").reshape(-1, 2),
        rows=np.frombuffer(rows, "<i8"),
        draws=draws,
        matches=matches,
        sources=sources,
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


def _is_named(file: DataFile) -> bool:
    return bool(file.entry and file.entry.is_named)


def _require_names_for_copies(
    sources: list[Source], numbers: np.ndarray, matches: np.ndarray, request: Request, earlier: Sequence[Part]
) -> None:
    """Refuse to repeat a named source's documents under a file's name, which would get them past `--mix NAME=0`."""
    if request.settings.source_column or not (matches >= 0).any():
        return
    store = Store(list(earlier))
    pairs = np.stack([numbers[matches >= 0], store.index("train")["source"][matches[matches >= 0]]], axis=1)
    for new, old in np.unique(pairs, axis=0).tolist():
        file, name = sources[new].file, store.manifest.sources[old].given_name
        if name and not sources[new].given_name:
            raise DFlashError(
                f"{file} repeats documents of the source {name}; give it as --data {name}={file}, or with another name"
            )


def _require_inherited_columns(displaced: Counter[tuple[str, str, str]], rows_by_file: Counter[str]) -> None:
    """Refuse a file that has the usual column where the store's `--columns` names another. Either may be meant."""
    for (file, mapping, column), count in displaced.items():
        if count > _MOST_DISPLACED * rows_by_file[file]:
            raise DFlashError(
                f'{file} has "{column}" in {count:,} rows that lack the column of the store\'s --columns {mapping}; '
                "give --columns for this data, or --columns '' for the usual names"
            )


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
