"""Encodes a store's arrays as Zarr v3 files in memory, so that each can be checksummed and written atomically.

zarr-python describes the arrays and encodes the tables. Shards are laid out here instead, to the same bytes: it spends
seconds of Python on one, and the thread that feeds the GPU needs the interpreter meanwhile.

A shard's file holds many *chunks*, each compressed and checksummed on its own. So a store has few files, and yet a
reader fetches only the chunks that its document touches.
"""

import json
import math
import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import zarr
from numcodecs import Blosc
from numcodecs.checksum32 import CRC32C
from numpy.lib.recfunctions import structured_to_unstructured
from zarr.codecs import BloscCodec, Crc32cCodec
from zarr.storage import MemoryStore

from dflash_shared.conversations import Conversations
from dflash_shared.storage.sealed import to_json
from dflash_shared.store import layout
from dflash_shared.store.codecs import EXACT
from dflash_shared.store.layout import Manifest, TokenFormat, split_arrays
from dflash_shared.store.lookup import own_lengths, teacher_tokens

CHUNK_TOKENS = 64  # reading a document wastes one chunk on average
CRC_BYTES = 4
_TABLE_CHUNK_BYTES = 1 << 25
_ABSENT = 2**64 - 1  # in a shard's index, the offset and size of a chunk that was not written
# For estimates of size. The factors, here and in `data_bytes`, are the shares that zstd leaves, measured on SmolLM2.
_BFLOAT16_BYTES = 0.8 * 2
_TOKEN_BYTES = 2

# The names of the arrays' dimensions, which xarray needs. Any other is named after its array, as in `keys_1`.
_DIMENSIONS = {
    "tokens|loss_mask|teacher_ids|teacher_logprobs|joint": ["token"],
    r"\d+": ["token", "column"],
    "final_hidden": ["token", "channel"],
    "documents|conversations": ["document"],
    "answers": ["answer"],
    "images": ["image"],
    "embedding|head|head_bias|token_counts": ["vocabulary", "channel"],
    "mean|std|scale|joint_basis|layer_place": ["layer", "channel"],
}

File = tuple[str, bytes]  # a key within the store, and the content


def manifest_file(manifest: Manifest) -> bytes:
    """Return the content of a part's own `zarr.json`."""
    return _group_metadata({layout.MANIFEST_KEY: manifest.model_dump()})


def skeleton(manifest: Manifest) -> Iterator[File]:
    """Yield the manifest's file first, and then the `zarr.json` of each split's groups and arrays."""
    yield layout.NODE, manifest_file(manifest)
    for split in layout.SPLITS:
        for group in (split, f"{split}/hidden"):
            yield f"{group}/{layout.NODE}", _group_metadata({})
        for name in split_arrays(manifest, split):
            yield array_metadata(manifest, split, name)


def array_metadata(manifest: Manifest, split: str, name: str) -> File:
    """Return the `zarr.json` of an array that has one entry for each stored token."""
    entry = split_arrays(manifest, split)[name]
    shape = (manifest.splits[split].shards * manifest.shard_rows, *entry.shape)
    _, files = _array_in_memory(shape, np.dtype(entry.dtype), _chunk_tokens(manifest, entry), manifest.shard_rows)
    return with_dimension_names(f"{split}/{name}/{layout.NODE}", files[layout.NODE].to_bytes())


def with_dimension_names(key: str, content: bytes) -> File:
    """Name the dimensions in an array's `zarr.json`. Any other file stays as it is."""
    if not key.endswith(layout.NODE) or "shape" not in (metadata := json.loads(content)):
        return key, content
    array = PurePosixPath(key).parent.name
    known = next((names for pattern, names in _DIMENSIONS.items() if re.fullmatch(pattern, array)), [])
    names = [known[axis] if axis < len(known) else f"{array}_{axis}" for axis in range(len(metadata["shape"]))]
    return key, json.dumps(metadata | {"dimension_names": names}, indent=2).encode()


def shard_file(manifest: Manifest, split: str, name: str, shard: int, values: np.ndarray) -> File:
    """Encode one shard of one array in Zarr's sharding format: the chunks, then an index of their offsets and sizes."""
    entry = split_arrays(manifest, split)[name]
    assert values.shape[1:] == entry.shape and len(values) <= manifest.shard_rows, name
    values = np.ascontiguousarray(values, entry.dtype)
    chunk_tokens = _chunk_tokens(manifest, entry)
    index = np.full((manifest.shard_rows // chunk_tokens, 2), _ABSENT, "<u8")
    blosc = Blosc(cname="zstd", clevel=1, shuffle=Blosc.SHUFFLE, typesize=values.itemsize)  # as in `_array_in_memory`
    pieces = []
    offset = 0
    for number, first in enumerate(range(0, len(values), chunk_tokens)):
        tokens = values[first : first + chunk_tokens]
        if len(tokens) < chunk_tokens:
            tokens = np.concatenate([tokens, np.zeros((chunk_tokens - len(tokens), *entry.shape), entry.dtype)])
        chunk = tokens.tobytes() if values.dtype == np.uint8 else blosc.encode(tokens)
        pieces += [chunk, crc32c(chunk)]
        index[number] = [offset, len(chunk) + CRC_BYTES]
        offset += len(chunk) + CRC_BYTES
    pieces += [index.tobytes(), crc32c(index.tobytes())]
    return layout.shard_key(f"{split}/{name}", shard, values.ndim), b"".join(pieces)


def table_files(name: str, table: np.ndarray) -> Iterator[File]:
    """Yield the files of a table, which is an array that is read all at once, and the `zarr.json` of its group."""
    if table.dtype.names:
        table = structured_to_unstructured(table)
    row_bytes = table.itemsize * math.prod(table.shape[1:])
    array, files = _array_in_memory(table.shape, table.dtype, max(1, min(len(table), _TABLE_CHUNK_BYTES // row_bytes)))
    array[:] = table
    yield f"{PurePosixPath(name).parent}/{layout.NODE}", _group_metadata({})
    for key in sorted(files):
        # A file is popped to free it, since an embedding takes gigabytes.
        yield with_dimension_names(f"{name}/{key}", files.pop(key).to_bytes())


def index_files(
    split: str, documents: np.ndarray, answers: np.ndarray, images: np.ndarray, conversations: Conversations
) -> Iterator[File]:
    """Yield the tables that list a split's documents, answers, images and conversations."""
    yield from table_files(f"{split}/documents", documents)
    yield from table_files(f"{split}/answers", answers)
    yield from table_files(f"{split}/conversations", conversations.ids.astype("<i8"))
    yield from table_files(f"{split}/keys", conversations.keys)
    if len(images):
        yield from table_files(f"{split}/images", images)
    if len(conversations.common):
        yield from table_files(f"{split}/common_keys", conversations.common)


def data_bytes(manifest: Manifest, indexes: dict[str, np.ndarray]) -> int:
    """Estimate the bytes of some documents. `indexes` has their `layout.DOCUMENT`s by split."""
    teacher_bytes = 0.55 * 6 * manifest.top_k  # an int32 id and a float16 log-probability
    if manifest.final_hidden:
        teacher_bytes += _BFLOAT16_BYTES * manifest.target.width
    total = 0.0
    for split, index in indexes.items():
        arrays = split_arrays(manifest, split)
        columns = sum(arrays[name].shape[0] for name in manifest.state_arrays(split, manifest.layers))
        state_bytes = _BFLOAT16_BYTES * columns if manifest.splits[split].codec == EXACT else columns
        total += own_lengths(index).sum() * (state_bytes + _TOKEN_BYTES) + teacher_tokens(index) * teacher_bytes
    return round(total)


def fixed_bytes(manifest: Manifest) -> int:
    """Estimate the bytes of the embedding, the LM head and the codec's basis. An appended part adds none."""
    if manifest.previous_id:
        return 0
    target = manifest.target
    vectors = target.vocab_size * (1 if target.tied_head else 2) + len(manifest.layers) * manifest.joint_components
    return round(_BFLOAT16_BYTES * target.width * vectors)


def _group_metadata(attributes: dict[str, Any]) -> bytes:
    return to_json({"zarr_format": 3, "node_type": "group", "attributes": attributes}, indent=2).encode()


def _chunk_tokens(manifest: Manifest, entry: TokenFormat) -> int:
    """Ids and masks are a few bytes a token, and need longer chunks to compress at all. Chunks must divide a shard."""
    return CHUNK_TOKENS if entry.shape else math.gcd(manifest.shard_rows, 4096)


def crc32c(content: bytes) -> bytes:
    return CRC32C.checksum(content).to_bytes(CRC_BYTES, "little")


def _array_in_memory(
    shape: tuple[int, ...], dtype: np.dtype, chunk_length: int, shard_length: int | None = None
) -> tuple[zarr.Array, dict[str, Any]]:
    """Create a Zarr array, and return it with the dict that its files are written to."""
    # Readers treat a missing chunk as damage, so a chunk of zeros must be written like any other.
    zarr.config.set({"array.write_empty_chunks": True})
    compressors: list[Any] = []
    # A lossy codec's bytes are close to random, and not worth a slower read. For the rest, shuffling bytes puts the
    # exponents of bfloat16 together, and they are the part that compresses.
    if dtype != np.uint8:
        compressors.append(BloscCodec(cname="zstd", clevel=1, shuffle="shuffle", typesize=dtype.itemsize))
    compressors.append(Crc32cCodec())
    chunks = (chunk_length, *shape[1:])
    shards = (shard_length, *shape[1:]) if shard_length else None
    files: dict[str, Any] = {}
    array = zarr.create_array(
        MemoryStore(files), shape=shape, dtype=dtype, chunks=chunks, shards=shards, compressors=compressors
    )
    return array, files
