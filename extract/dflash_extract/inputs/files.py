"""Streams the rows of files of any supported kind.

A file's first bytes decide how it is read, since names often mislead.
"""

import gzip
import io
import lzma
import re
import sys
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import IO

import filetype
import fsspec.compression
import numpy as np
import pyarrow as pa

from dflash_extract.inputs.columnar import columnar_rows, is_columnar
from dflash_extract.inputs.encoding import KEEP_BAD_BYTES, Opener, text_encoding
from dflash_extract.inputs.json_rows import json_rows
from dflash_extract.inputs.rows import COMMENT_OR_FENCE, InputRow
from dflash_extract.inputs.sources import DataFile
from dflash_extract.inputs.tables import table_rows
from dflash_extract.settings import DataSettings
from dflash_shared.errors import DFlashError, reason
from dflash_shared.terminal import note

if sys.version_info >= (3, 14):
    from compression.zstd import ZstdError
else:
    from backports.zstd import ZstdError

_SAMPLE_SEED = 0
_HEAD_BYTES = 1 << 20
_COMPRESSIONS = ("gz", "bz2", "xz", "zst", "lz4")
# What the readers raise for a damaged file. RuntimeError is lz4's, and zipfile's for a method that it lacks.
_DAMAGE = (
    OSError,
    EOFError,
    RuntimeError,
    zlib.error,
    lzma.LZMAError,
    ZstdError,
    zipfile.BadZipFile,
    pa.ArrowException,
)

_ZIP_MAGIC = b"PK\x03\x04"
_ZIP_ENCRYPTED_FLAG = 1
_OFFICE_MEMBERS = {"[Content_Types].xml", "mimetype"}  # of Microsoft's formats and of OpenDocument
_MEMBER_WITHOUT_DATA = re.compile(r"(^|/)(\.|__MACOSX|README|LICEN[SC]E)")

_GIT_LFS_POINTER = b"version https://git-lfs"
_TEXT_SUFFIX = re.compile(r"\.(\w*json\w*|csv|tsv|txt)(\.\w+)?$")  # perhaps followed by that of a compression
_LEADING_COMMENTS = re.compile(rf"\A(?:(?:{COMMENT_OR_FENCE.pattern})\s*\n\s*)+")
_JSON_OPENING = re.compile(r'\{\s*"|\[\s*[\[{\]]')


def read_rows(files: Sequence[DataFile], settings: DataSettings) -> Iterator[InputRow]:
    """Yield the rows of all the files in order, or those that `--sample` draws."""
    yield from draw_rows(files, settings)[0]


def draw_rows(
    files: Sequence[DataFile], settings: DataSettings, at_least: int = 0
) -> tuple[Iterator[InputRow], np.ndarray | None]:
    """Return `read_rows`, and with `--sample` each row's place in the draw. `at_least` enlarges the sample."""
    if not settings.sample:
        return _all_rows(files, settings), None
    count = sum(1 for _ in _all_rows(files, settings))
    if count <= settings.sample:
        note(f"--sample {settings.sample} takes all of the {count:,} rows")
    # Each row draws a number and the lowest win, so a smaller sample lies within a larger one.
    places = np.random.default_rng(_SAMPLE_SEED).random(count).argsort().argsort()
    is_drawn = places < max(settings.sample, at_least)
    return compress(_all_rows(files, settings), is_drawn), places[is_drawn]


def _all_rows(files: Sequence[DataFile], settings: DataSettings) -> Iterator[InputRow]:
    """A damaged file is an error, and so is finding no row at all."""
    found_a_row = False
    for file in files:
        try:
            for row in _file_rows(file.name, file.open, settings):
                found_a_row = True
                if file.entry:
                    row = replace(row, source=file.entry.name, is_source_named=file.entry.is_named)
                yield row
        except _DAMAGE as error:
            raise DFlashError(f"{file.name} cannot be read ({reason(error)}); give a whole file") from None
    if not found_a_row:
        raise DFlashError(f"{', '.join(settings.data)} is empty; give a file with one conversation in each row")


def _file_rows(name: str, opener: Opener, settings: DataSettings, *, in_archive: bool = False) -> Iterator[InputRow]:
    """Hand one file, or one member of an archive, to the reader for its kind."""
    with opener() as file:
        head = file.read(_HEAD_BYTES)
    extension = filetype.guess_extension(head)
    is_compressed = extension in _COMPRESSIONS
    is_zip = head.startswith(_ZIP_MAGIC)
    if in_archive and (is_compressed or is_zip):
        raise DFlashError(f"{name} is an archive within an archive; unpack it")

    if is_compressed:
        yield from _file_rows(name, partial(_decompressed, opener, extension), settings, in_archive=True)
    elif is_zip:
        with opener() as file:
            yield from _zip_rows(name, zipfile.ZipFile(file), settings)
    elif is_columnar(head):
        with opener() as file:
            yield from columnar_rows(name, file, head)
    else:
        yield from _text_rows(name, opener, head, settings)


@contextmanager
def _decompressed(opener: Opener, extension: str) -> Iterator[IO[bytes]]:
    decompress = fsspec.compression.compr[fsspec.utils.compressions[extension]]
    if extension == "gz":
        decompress = gzip.open  # fsspec would take the isal package if it is there, whose errors are its own
    with opener() as packed, decompress(packed, mode="rb") as file:
        yield file


def _zip_rows(name: str, archive: zipfile.ZipFile, settings: DataSettings) -> Iterator[InputRow]:
    if _OFFICE_MEMBERS & set(archive.namelist()):
        raise DFlashError(f"{name} is a workbook or document; save it as CSV")
    for member in sorted(archive.infolist(), key=lambda member: member.filename):
        if member.flag_bits & _ZIP_ENCRYPTED_FLAG:
            raise DFlashError(f"{name} has a password; unpack it")
        if member.is_dir() or _MEMBER_WITHOUT_DATA.search(member.filename):
            continue
        yield from _file_rows(f"{name}/{member.filename}", partial(archive.open, member), settings, in_archive=True)


def _text_rows(name: str, opener: Opener, head: bytes, settings: DataSettings) -> Iterator[InputRow]:
    """Read a text file as JSON if it looks or is named like JSON, and otherwise as a table or as plain lines."""
    encoding = text_encoding(name, head, opener, settings.encoding)
    opening = head.decode(encoding, errors="ignore").lstrip("\ufeff \t\r\n")
    if _looks_binary(opening) or head.startswith(_GIT_LFS_POINTER):
        raise DFlashError(f"{name} is not data that can be read; give JSONL, JSON, Parquet, Arrow, CSV or TSV")
    opening = _LEADING_COMMENTS.sub("", opening)
    named = _TEXT_SUFFIX.search(name.lower())
    suffix = named[1] if named else ""

    with opener() as file:
        text = io.TextIOWrapper(file, encoding, errors=KEEP_BAD_BYTES)
        try:
            if _JSON_OPENING.match(opening) or "json" in suffix:
                yield from json_rows(name, text, opening, settings)
            else:
                yield from table_rows(name, text, settings, may_be_prose=suffix == "txt")
        except UnicodeError:
            raise DFlashError(f"{name} is not {encoding} text throughout; name its encoding with --encoding") from None


def _looks_binary(opening: str) -> bool:
    """Text may have a stray zero or two, and zeros as padding at its end."""
    return opening[:4096].rstrip("\0").count("\0") > 2
