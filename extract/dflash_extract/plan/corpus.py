"""Tokenises all the data into a corpus, and finds its shared prefixes and the documents that the store has already.

The tokens wait in a temporary file, since two billion do not belong in memory. A corpus also has the records that the
store holds, and those that `--sample` leaves for later. Conversations and the split are found among them all, and so
come out the same as in one extraction.
"""

import hashlib
import json
import os
import sys
import tempfile
from array import array
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from dflash_extract.conversations.fields import Unread
from dflash_extract.engines.batching import MIN_SHARED_TOKENS, shared_length
from dflash_extract.images.files import bytes_of
from dflash_extract.images.keys import images_in
from dflash_extract.inputs.files import draw_records
from dflash_extract.inputs.sources import DataFile
from dflash_extract.plan.request import Request
from dflash_extract.tokenise.counts import RecordCounts, counting_records
from dflash_extract.tokenise.encoder import Encoder
from dflash_extract.tokenise.pool import encode_and_count
from dflash_extract.write.placement import shared_among
from dflash_shared.conversations import answers_in, document_hash, short_hash
from dflash_shared.errors import DFlashError, accessing
from dflash_shared.store.layout import ANSWER, DOCUMENT, IMAGE, SPLITS, Source
from dflash_shared.store.part import Part
from dflash_shared.store.reader import Store

NEW = -2  # see `_match_stored`
STORED = -1
UNSPLIT = -1  # the side of a document that comes from no store

_ID_BYTES = 4
_TOKENS_IN_MEMORY = 1 << 26  # while documents are sorted
_MOST_SOURCES = 10_000
_MOST_DISPLACED = 0.1  # of a file's records, that may have the usual column in place of an inherited one
_SAMPLE_POOL = 100_000  # records among which a sample is split; in more, the cap would leave it little to validate on


class Spool:
    """Documents end to end, each as its int32 keyed tokens and then its loss mask, and images between them.

    The file has no name, so that not even a kill leaves it behind. Errors name its folder.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.images: dict[int, tuple[int, int]] = {}  # by hash, where each starts and its size
        with accessing("write the tokens to a temporary file in", folder):
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115

    def append(self, content: bytes) -> int:
        """Return where it starts."""
        with accessing("write the tokens to a temporary file in", self._folder):
            start = self._file.seek(0, os.SEEK_END)
            self._file.write(content)
            self._file.flush()
        return start

    def tokens(self, document: np.void, begin: int = 0, end: int = sys.maxsize) -> np.ndarray:
        """Return a document's tokens between two positions, as far as it reaches."""
        count = max(0, min(end, int(document["length"])) - begin)
        return np.frombuffer(self.read(document["start"] + _ID_BYTES * begin, _ID_BYTES * count), "<i4")

    def loss_mask(self, document: np.void) -> np.ndarray:
        length = int(document["length"])
        return np.frombuffer(self.read(document["start"] + _ID_BYTES * length, length), bool)

    def close(self) -> None:
        with suppress(OSError):  # it tries a failed write once more, and nobody needs those bytes now
            self._file.close()

    def read(self, start: int, size: int) -> bytes:
        with accessing("read the tokens from a temporary file in", self._folder):
            self._file.seek(start)
            return self._file.read(size)


class Corpus:
    """The request's documents in the order of the files, with their tokens in `spool`. `earlier`: the store's parts."""

    def __init__(self, request: Request, spool: Spool, earlier: list[Part]) -> None:
        self.spool = spool
        with counting_records(request.settings, request.files) as counts:
            self._tokenise(request, counts)
            contents = _content_hashes(self.index, self.answers)
            source_names = [self.sources[source].source_name for source in self.index["source"].tolist()]
            self.matches = np.full(len(contents), NEW, "<i8")  # for each document, what `_match_stored` says
            if earlier:
                store = Store(earlier)
                self.matches = _match_stored(store, source_names, contents, self.draws.argsort(kind="stable"))
                if not request.settings.source_column:
                    self._require_names_for_copies(store)
            with_new = {self.sources[source].file for source in np.unique(self.index["source"][self.matches == NEW])}
            counts.mark_unused({source.file for source in self.sources} - with_new)
            counts.report_and_raise()
        self.counts = counts.facts()  # of the records that were read, left out or changed

        sides = self.sides[self.sides != UNSPLIT]
        hashed = np.concatenate([contents, self.index["opening"], self.draws, self.matches, sides])
        self.digest = hashlib.sha256(json.dumps(source_names).encode() + hashed.tobytes()).hexdigest()

    def _tokenise(self, request: Request, counts: RecordCounts) -> None:
        settings = request.settings
        are_all_named = all(file.manifests or (file.entry and file.entry.is_named) for file in request.files)
        counts.needs_source_column = "source_column" not in request.inherited or not are_all_named
        encoder = Encoder(request.pretrained, settings, settings.max_length)
        inputs, draws = draw_records(request.files, settings, _SAMPLE_POOL if 0 < settings.val_fraction < 1 else 0)
        is_drawn = None if draws is None else draws < settings.sample

        # Flat arrays of int64 take far less memory than lists would for millions of documents.
        index, answers, images, links, records, sides = (array("q") for _ in range(6))
        source_numbers: dict[tuple[str, str, str, str], int] = {}  # by the arguments of `_source`
        names: set[str] = set()
        records_by_file: Counter[str] = Counter()
        displaced: Counter[tuple[str, str, str]] = Counter()
        for number, encoded in enumerate(encode_and_count(inputs, encoder, Encoder.documents, counts, is_drawn)):
            record = encoded.record
            records_by_file[record.file] += 1
            for warning in encoded.warnings:
                if isinstance(warning, Unread) and warning.displaced_by and "columns" in request.inherited:
                    displaced[record.file, warning.displaced_by, warning.pattern] += 1
            if encoded.fault:
                continue

            origin = (record.file, record.unit, json.dumps(encoded.sampling), encoded.source)
            source = source_numbers.setdefault(origin, len(source_numbers))
            for document in encoded.documents:
                ids, mask = document.ids, document.mask
                start = self.spool.append(ids.tobytes() + mask.tobytes())
                for url, (begin, end, value) in zip(document.images, images_in(ids), strict=False):
                    images.extend((len(records), begin, end, value))
                    if value not in self.spool.images:
                        self.spool.images[value] = self.spool.append(content := bytes_of(url)), len(content)
                ids_hash = document_hash(ids)
                opening = short_hash(encoded.opening) if encoded.opening else ids_hash
                opening = (record.stored and record.stored.opening) or opening
                sides.append(SPLITS.index(record.stored.split) if record.stored else UNSPLIT)
                found = list(answers_in(ids, mask, request.pretrained.stop_ids))
                supervised = int(np.count_nonzero(mask))
                anchors = supervised - len(found)  # an anchor and its next token are supervised
                index.extend((start, len(ids), supervised, anchors, source, record.number, ids_hash, 0, 0, opening))
                for *answer, prompt, exchange in found:
                    answers.extend((len(records), *answer))
                    links.extend((prompt, exchange))
                records.append(number)

            if settings.source_column and (is_drawn is None or is_drawn[number]):
                names.add(encoded.source)
                if len(names) > _MOST_SOURCES:
                    raise DFlashError(
                        f"--source-column {settings.source_column} has over {_MOST_SOURCES:,} values; "
                        "name a column of categories"
                    )

        # A file that has the usual column where the store's `--columns` names another could mean either.
        for (file, mapping, column), count in displaced.items():
            if count > _MOST_DISPLACED * records_by_file[file]:
                raise DFlashError(
                    f'{file} has "{column}" in {count:,} records that lack the column of the store\'s --columns '
                    f"{mapping}; give --columns for this data, or --columns '' for the usual names"
                )

        files_by_name = {file.name: file for file in request.files}
        self.sources = [_source(*origin, files_by_name) for origin in source_numbers]
        for each in self.sources:
            each.image_root = os.path.abspath(settings.image_root) if settings.image_root else None
        self.index = np.frombuffer(index, DOCUMENT)  # `start` is each document's place in the spool
        self.answers = np.frombuffer(answers, ANSWER)  # one for each run of supervised tokens
        self.images = np.frombuffer(images, IMAGE)
        self.links = np.frombuffer(links, "<i8").reshape(-1, 2)  # the hashes of each answer's prompt and exchange
        self.records = np.frombuffer(records, "<i8")  # the number of the record that gave each document
        self.sides = np.frombuffer(sides, "<i8")  # the index in `SPLITS` of the split that each has in its store
        self.draws = np.zeros(len(records), "<i8") if draws is None else draws[records]  # its place in `--sample`
        self.stop_ids = encoder.turn_ends.stop_ids  # the checkpoint's, and the chat template's end of turn

    def _require_names_for_copies(self, store: Store) -> None:
        """Refuse to repeat a named source's documents under a file's name, which would get past `--mix NAME=0`."""
        is_copy = self.matches >= 0
        pairs = np.stack([self.index["source"][is_copy], store.index("train")["source"][self.matches[is_copy]]], axis=1)
        for new, old in np.unique(pairs, axis=0).tolist():
            file, name = self.sources[new].file, store.manifest.sources[old].given_name
            if name and not self.sources[new].given_name:
                raise DFlashError(
                    f"{file} repeats documents of the source {name}; "
                    f"give it as --data {name}={file}, or with another name"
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


class Prefixes:
    """The prefixes that a corpus's documents share, so that each is computed and stored once, as in a prefix cache.

    Sorted by their tokens, each document shares more with the one before it than with any earlier one. So one number
    for each document describes all the sharing.
    """

    def __init__(self, corpus: Corpus) -> None:
        # Sort by a few tokens at a time, since all would not fit in memory. Only those that tie need the next few.
        order: list[int] = []
        to_sort = [(list(range(len(corpus.index))), 0)]  # a stack of groups, each with the tokens that it has in common
        while to_sort:
            group, begin = to_sort.pop()
            if len(group) == 1 or corpus.index["length"][group].max() <= begin:
                order += group
                continue
            end = begin + max(MIN_SHARED_TOKENS, min(2 * begin, _TOKENS_IN_MEMORY // len(group)))
            by_tokens: dict[bytes, list[int]] = defaultdict(list)
            for member in group:
                by_tokens[corpus.spool.tokens(corpus.index[member], begin, end).tobytes()].append(member)
            to_sort += [(by_tokens[tokens], end) for tokens in sorted(by_tokens, reverse=True)]

        self._order = np.array(order)
        self._lengths = corpus.index["length"][self._order]
        self._shared = np.zeros(len(self._order), np.int64)  # with the one before
        previous = np.empty(0, np.int32)
        for position, document in enumerate(corpus.index[self._order]):
            tokens = corpus.spool.tokens(document)
            self._shared[position] = shared_length(tokens, previous)
            previous = tokens

    def continuations(self) -> np.ndarray:
        """For each document, return one that begins with all its tokens and that none continues. It may be itself."""
        last_places = np.flatnonzero(np.append(self._shared[1:], 0) < self._lengths)
        return self._order[last_places[np.searchsorted(last_places, self._order.argsort())]]

    def parents(self) -> np.ndarray:
        """For each document, return the longest one that it continues, or else itself. A copy continues nothing."""
        parents = np.arange(len(self._order))
        path: list[tuple[int, int]] = []  # the documents that the current one begins with, and their lengths
        for document, length, shared in zip(self._order, self._lengths.tolist(), self._shared.tolist(), strict=True):
            while path and path[-1][1] > min(shared, length - 1):
                path.pop()
            if path:
                parents[document] = path[-1][0]
            path.append((document, length))
        return parents

    def sharing_order(self, members: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return an order of `members`, and the tokens that each shares with the one before.

        members: indices in the corpus, rising. A *tree* is a run of documents that share a prefix. Trees stay in the
        order of the files.
        """
        places = np.flatnonzero(np.isin(self._order, members))
        order = np.searchsorted(members, self._order[places])
        shared = shared_among(self._shared, places)
        shared[shared < MIN_SHARED_TOKENS] = 0
        tree_of_each = np.cumsum(shared == 0) - 1
        first_in_files = np.minimum.reduceat(order, np.flatnonzero(shared == 0))  # for each tree
        by_tree = first_in_files[tree_of_each].argsort(kind="stable")
        return order[by_tree], shared[by_tree]
