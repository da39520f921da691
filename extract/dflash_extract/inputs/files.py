"""A file's rows, streamed. Its first bytes decide how it is read, since names often mislead."""

import io
import json
import lzma
import re
import sys
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import IO, Any

import filetype
import fsspec.compression
import pyarrow as pa
import pyarrow.parquet as pq

from dflash_extract.inputs.encoding import KEEP_BAD_BYTES, Opener, text_encoding
from dflash_extract.inputs.json_rows import json_rows
from dflash_extract.inputs.rows import ASIDE, InputRow, Unusable
from dflash_extract.inputs.sources import DataFile
from dflash_extract.inputs.tables import table_rows
from dflash_extract.settings import DataSettings
from dflash_shared.errors import DFlashError, reason

if sys.version_info >= (3, 14):
    from compression.zstd import ZstdError
else:
    from backports.zstd import ZstdError

_SAMPLE_BYTES = 1 << 20
_BATCH_ROWS = 64
# What the readers raise for a damaged file. RuntimeError is lz4's, and zipfile's for a method that it lacks.
_BROKEN = (
    OSError,
    EOFError,
    RuntimeError,
    zlib.error,
    lzma.LZMAError,
    ZstdError,
    zipfile.BadZipFile,
    pa.ArrowException,
)


def read_rows(files: Sequence[DataFile], settings: DataSettings) -> Iterator[InputRow]:
    empty = True
    for file in files:
        try:
            for row in _rows(file.name, file.open, settings):
                empty = False
                yield row
        except _BROKEN as error:
            raise DFlashError(f"{file.name} cannot be read ({reason(error)}); give a whole file") from None
    if empty:
        raise DFlashError(f"{', '.join(settings.data)} is empty; give a file with one conversation in each row")


def _rows(name: str, opener: Opener, settings: DataSettings, packed: bool = False) -> Iterator[InputRow]:
    with opener() as file:
        sample = file.read(_SAMPLE_BYTES)
    compression = fsspec.utils.compressions.get(filetype.guess_extension(sample))
    is_zip = sample.startswith(b"PK\x03\x04")
    if packed and (compression or is_zip):
        raise DFlashError(f"{name} is an archive within an archive; unpack it")
    if is_zip:
        with opener() as file:
            yield from _zip_rows(name, zipfile.ZipFile(file), settings)
    elif compression:
        yield from _rows(name, partial(_decompressed, opener, compression), settings, True)
    elif sample.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")):
        with opener() as file:
            yield from _columnar_rows(name, file, sample)
    else:
        encoding = text_encoding(name, sample, opener, settings.encoding)
        with opener() as file:
            yield from _text_rows(name, file, sample, encoding, settings)


@contextmanager
def _decompressed(opener: Opener, compression: str) -> Iterator[IO[bytes]]:
    with opener() as packed, fsspec.compression.compr[compression](packed, mode="rb") as file:
        yield file


def _zip_rows(name: str, archive: zipfile.ZipFile, settings: DataSettings) -> Iterator[InputRow]:
    if "[Content_Types].xml" in archive.namelist() or "mimetype" in archive.namelist():
        raise DFlashError(f"{name} is a workbook or document; save it as CSV")
    for member in sorted(archive.infolist(), key=lambda each: each.filename):
        if member.flag_bits & 1:
            raise DFlashError(f"{name} has a password; unpack it")
        if not member.is_dir() and not re.search(r"(^|/)(\.|__MACOSX|README|LICEN[SC]E)", member.filename):
            yield from _rows(f"{name}/{member.filename}", partial(archive.open, member), settings, True)


def _columnar_rows(name: str, file: IO[bytes], sample: bytes) -> Iterator[InputRow]:
    if sample.startswith(b"PAR1"):
        batches = pq.ParquetFile(file, buffer_size=_SAMPLE_BYTES).iter_batches(_BATCH_ROWS, use_threads=False)
    elif sample.startswith(b"ARROW1"):
        reader = pa.ipc.open_file(file)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        batches = pa.ipc.open_stream(file)
    pieces = (batch.slice(start, _BATCH_ROWS) for batch in batches for start in range(0, len(batch), _BATCH_ROWS))
    records = (record for piece in pieces for record in _records(piece))
    return (InputRow(name, number, record, "row") for number, record in enumerate(records, 1))


def _records(batch: Any) -> list[dict[str, Any] | Unusable]:
    try:
        kind = pa.struct(batch.schema)
        return [_as_written(each, kind) for each in batch.to_pylist(maps_as_pydicts="lossy")]
    except (ValueError, OverflowError, RecursionError) as error:
        if len(batch) == 1:
            return [Unusable("a value that cannot be read", "correct it or drop its column", reason(error))]
        return [record for row in range(len(batch)) for record in _records(batch.slice(row, 1))]


def _as_written(value: Any, kind: Any) -> Any:
    """Arrow gives every object the keys of all the others, as nulls, and holds values of mixed types as JSON text."""
    if isinstance(kind, pa.JsonType) and value is not None:
        return json.loads(value)
    if isinstance(value, dict) and pa.types.is_struct(kind):
        return {key: _as_written(each, kind[key].type) for key, each in value.items() if each is not None}
    if isinstance(value, list) and not pa.types.is_primitive(inner := getattr(kind, "value_type", pa.null())):
        return [_as_written(each, inner) for each in value]
    return value


def _text_rows(name: str, file: IO[bytes], sample: bytes, encoding: str, settings: DataSettings) -> Iterator[InputRow]:
    start = sample.decode(encoding, errors="ignore").lstrip("\ufeff \t\r\n")
    if start[:4096].rstrip("\0").count("\0") > 2 or sample.startswith(b"version https://git-lfs"):
        raise DFlashError(f"{name} is not data that can be read; give JSONL, JSON, Parquet, Arrow, CSV or TSV")
    text = io.TextIOWrapper(file, encoding, errors=KEEP_BAD_BYTES)
    kind = re.search(r"\.(\w*json\w*|csv|tsv|txt)(\.\w+)?$", name.lower())
    is_table = bool(kind and kind[1] in ("csv", "tsv"))
    start = re.sub(rf"\A(?:(?:{ASIDE.pattern})\s*\n\s*)+", "", start)
    try:
        if re.match(r'\{\s*"|\[\s*[\[{\]]', start) or (kind and "json" in kind[1]):
            yield from json_rows(name, text, start, settings)
        else:
            yield from table_rows(name, text, settings, else_lines=bool(kind) and not is_table)
    except UnicodeError:
        raise DFlashError(f"{name} is not {encoding} text throughout; name its encoding with --encoding") from None
