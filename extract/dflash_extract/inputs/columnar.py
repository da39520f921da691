"""Reads the rows of Parquet and Arrow files, a few at a time, and restores them to how they were written."""

import json
from collections.abc import Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from dflash_extract.inputs.rows import InputRow, Unusable
from dflash_shared.errors import reason

_PARQUET_MAGIC = b"PAR1"
_ARROW_FILE_MAGIC = b"ARROW1"
_ARROW_STREAM_MAGIC = b"\xff\xff\xff\xff"
_READ_BUFFER_BYTES = 1 << 20
_BATCH_ROWS = 64  # the most that are held as Python objects at once


def is_columnar(head: bytes) -> bool:
    return head.startswith((_PARQUET_MAGIC, _ARROW_FILE_MAGIC, _ARROW_STREAM_MAGIC))


def columnar_rows(name: str, file: IO[bytes], head: bytes) -> Iterator[InputRow]:
    """Yield the rows of a file whose first bytes are `head`."""
    number = 0
    for batch in _batches(file, head):
        for start in range(0, len(batch), _BATCH_ROWS):  # an Arrow file's batches are as large as its writer chose
            for record in _records(batch.slice(start, _BATCH_ROWS)):
                number += 1
                yield InputRow(name, number, record, "row")


def _batches(file: IO[bytes], head: bytes) -> Iterator[pa.RecordBatch]:
    if head.startswith(_PARQUET_MAGIC):
        parquet = pq.ParquetFile(file, buffer_size=_READ_BUFFER_BYTES)
        yield from parquet.iter_batches(_BATCH_ROWS, use_threads=False)
    elif head.startswith(_ARROW_FILE_MAGIC):
        reader = pa.ipc.open_file(file)
        for index in range(reader.num_record_batches):
            yield reader.get_batch(index)
    else:
        yield from pa.ipc.open_stream(file)


def _records(batch: pa.RecordBatch) -> list[dict[str, Any] | Unusable]:
    try:
        row_type = pa.struct(batch.schema)
        return [_as_written(record, row_type) for record in batch.to_pylist(maps_as_pydicts="lossy")]
    except (ValueError, OverflowError, RecursionError) as error:
        if len(batch) == 1:
            return [Unusable("a value that cannot be read", "correct it or drop its column", reason(error))]
    # One bad value fails the whole conversion. Row by row, it costs only its own row.
    records = []
    for index in range(len(batch)):
        records += _records(batch.slice(index, 1))
    return records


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
