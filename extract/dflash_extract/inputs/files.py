"""Streams the records of data files: JSON, CSV, text, Parquet and Arrow, plain or compressed, and stores.

A file's first bytes decide how it is read, since names often mislead.
"""

import gzip
import json
import re
import zipfile
from collections.abc import Iterator, Sequence
from itertools import chain, compress, count
from pathlib import Path
from typing import IO, Any

import filetype
import fsspec.compression
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dflash_extract.inputs.records import Record, Stored, Unusable
from dflash_extract.inputs.sources import DataFile
from dflash_extract.inputs.text import text_records
from dflash_extract.settings import DataSettings
from dflash_shared.errors import DFlashError, reason
from dflash_shared.storage.location import is_remote
from dflash_shared.storage.retry import in_threads
from dflash_shared.store.reader import open_all_parts

_BLOCK_BYTES = 1 << 20
_BATCH_RECORDS = 64  # of Parquet or Arrow: the most that are held as Python objects at once
_COMPRESSIONS = ("gz", "bz2", "xz", "zst", "lz4")

_PARQUET_MAGIC = b"PAR1"
_ARROW_FILE_MAGIC = b"ARROW1"
_ARROW_STREAM_MAGIC = b"\xff\xff\xff\xff"
_ZIP_MAGIC = b"PK\x03\x04"


def read_records(files: Sequence[DataFile], settings: DataSettings) -> Iterator[Record]:
    """Yield the records of all the files in order, or those that `--sample` draws."""
    yield from draw_records(files, settings)[0]


def draw_records(
    files: Sequence[DataFile], settings: DataSettings, at_least: int = 0
) -> tuple[Iterator[Record], np.ndarray | None]:
    """Return `read_records`, and with `--sample` each record's place in the draw. `at_least` enlarges the sample."""
    if not settings.sample:
        return _all_records(files, settings), None
    total = sum(1 for _ in _all_records(files, settings))
    # Each record draws a number and the lowest win, so a smaller sample lies within a larger one.
    places = np.random.default_rng(seed=0).random(total).argsort().argsort()
    is_drawn = places < max(settings.sample, at_least)
    return compress(_all_records(files, settings), is_drawn), places[is_drawn]


def _all_records(files: Sequence[DataFile], settings: DataSettings) -> Iterator[Record]:
    record = None
    for file in files:
        source = (file.entry.name, file.entry.is_named) if file.entry else ("", False)
        if file.manifests:
            for record in _store_records(file):
                yield record
            continue
        folder = file.place.parent if isinstance(file.place, Path) and not is_remote(file.name) else None
        try:
            with file.open() as opened:
                for record in _file_records(file.name, opened, settings):
                    yield Record(record.file, record.number, record.content, record.unit, *source, folder=folder)
        except DFlashError:
            raise
        except Exception as error:  # each reader and decompressor raises kinds of its own for a damaged file
            fix = "give an intact file with no password, and if it is text, check --encoding"
            raise DFlashError(f"{file.name} cannot be read ({reason(error)}); {fix}") from None
    if record is None:
        raise DFlashError(f"{', '.join(settings.data)} is empty; give a file with one conversation in each record")


def _store_records(file: DataFile) -> Iterator[Record]:
    """Yield a store's documents as token ids. One that it holds for several sources comes once for each."""
    store = open_all_parts(file.name)
    documents = [(*place, store.index(place[0])["source"][place[1]]) for place in store.document_ids("all")]
    documents += [("train", index, source) for index, source in store.copies().tolist()]
    given_name = file.entry.name if file.entry and file.entry.is_named else None
    for first in range(0, len(documents), _BATCH_RECORDS):
        some = documents[first : first + _BATCH_RECORDS]
        read = in_threads(lambda each: store.tokens_and_mask(*each[:2]), some)
        for number, (split, index, source_number), (tokens, mask) in zip(count(first + 1), some, read):
            source = store.manifest.sources[source_number]
            stored = Stored(split, int(store.index(split)["opening"][index]), source.sampling, store.manifest.target)
            content = {"input_ids": tokens.tolist(), "loss_mask": mask.tolist()}
            yield Record(file.name, number, content, "document", given_name or source.source_name, True, stored)


def _file_records(name: str, file: IO[bytes], settings: DataSettings, *, in_archive: bool = False) -> Iterator[Record]:
    """Hand one file, or one member of an archive, to the reader for its format."""
    start = file.read(_BLOCK_BYTES)
    file.seek(0)
    kind = filetype.guess_extension(start)
    if in_archive and (kind in _COMPRESSIONS or start.startswith(_ZIP_MAGIC)):
        raise DFlashError(f"{name} is an archive within an archive; unpack it")

    if kind in _COMPRESSIONS:
        # For gzip, fsspec would take the isal package if it is there, with which nothing here is tested.
        decompress: Any = gzip.open if kind == "gz" else fsspec.compression.compr[fsspec.utils.compressions[kind]]
        with decompress(file, mode="rb") as unpacked:
            yield from _file_records(name, unpacked, settings, in_archive=True)
    elif start.startswith(_ZIP_MAGIC):
        archive = zipfile.ZipFile(file)
        if {"[Content_Types].xml", "mimetype"} & set(archive.namelist()):  # Microsoft's formats, and OpenDocument
            raise DFlashError(f"{name} is a workbook or document; save it as CSV")
        for member in sorted(archive.infolist(), key=lambda member: member.filename):
            if not member.is_dir() and not re.search(r"(^|/)(\.|__MACOSX|README|LICEN[SC]E)", member.filename):
                with archive.open(member) as unpacked:
                    yield from _file_records(f"{name}/{member.filename}", unpacked, settings, in_archive=True)
    elif start.startswith((_PARQUET_MAGIC, _ARROW_FILE_MAGIC, _ARROW_STREAM_MAGIC)):
        if start.startswith(_PARQUET_MAGIC):
            batches = pq.ParquetFile(file, buffer_size=_BLOCK_BYTES).iter_batches(_BATCH_RECORDS, use_threads=False)
        elif start.startswith(_ARROW_FILE_MAGIC):
            reader = pa.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pa.ipc.open_stream(file)
        for number, content in enumerate(chain.from_iterable(map(_arrow_rows, batches)), 1):
            yield Record(name, number, content, "row")
    else:
        yield from text_records(name, file, start, settings)


def _arrow_rows(batch: pa.RecordBatch, size: int = _BATCH_RECORDS) -> Iterator[dict[str, Any] | Unusable]:
    """Convert `size` rows at a time, since an Arrow file's batches are as large as its writer chose."""
    record_type = pa.struct(batch.schema)
    for offset in range(0, len(batch), size):
        rows = batch.slice(offset, size)
        try:
            yield from [_as_written(values, record_type) for values in rows.to_pylist(maps_as_pydicts="lossy")]
        except (ValueError, OverflowError, RecursionError) as error:
            if size == 1:
                yield Unusable("a value that cannot be read", "correct it or drop its column", reason(error))
            else:  # one bad value fails them all; converted one at a time, it costs only its own record
                yield from _arrow_rows(rows, 1)


def _as_written(value: Any, arrow_type: pa.DataType) -> Any:
    """Undo what Arrow does to fit values into one schema.

    It gives every object the keys of all the others, as nulls, and holds values of mixed types as JSON text.
    """
    if isinstance(arrow_type, pa.JsonType) and value is not None:
        return json.loads(value)
    if isinstance(value, dict) and pa.types.is_struct(arrow_type):
        return {key: _as_written(member, arrow_type[key].type) for key, member in value.items() if member is not None}
    if isinstance(value, list):
        item_type = getattr(arrow_type, "value_type", pa.null())
        if not pa.types.is_primitive(item_type):  # a list of numbers, such as token ids, has nothing to undo
            return [_as_written(item, item_type) for item in value]
    return value
