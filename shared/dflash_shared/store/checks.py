"""What a store's arrays must be like. A stranger can seal any content, so checksums prove nothing of that.

Each function raises one of `records.MALFORMED`. `layout` bounds the manifest, and `records` the names of files.
"""

import math
import operator
import re
from itertools import accumulate
from typing import Any

import numpy as np

from dflash_shared.store import layout, lookup
from dflash_shared.store.records import Stamps, require
from dflash_shared.upgrade.stores import lacks_table


def check_array(name: str, node: dict[str, Any], manifest: layout.Manifest, stamps: Stamps) -> None:
    """Its `zarr.json` must have the type and the shape that the manifest implies, and must not be a zip bomb."""
    shape, dtype = [*map(operator.index, node["shape"])], node["data_type"]
    length, *row = map(operator.index, node["chunk_grid"]["configuration"]["chunk_shape"])
    require(length > 0, row == shape[1:])
    split, _, array = name.partition("/")
    if split in layout.SPLITS and (token := layout.split_arrays(manifest, split).get(array)):
        chunk_length = node["codecs"][0]["configuration"]["chunk_shape"][0]
        require(token == (tuple(row), dtype), length == manifest.shard_rows, chunk_length <= (64 if row else 4096))
        return require(shape[0] == manifest.splits[split].shards * length)

    vocabulary, width, layers = [manifest.target.vocab_size], [manifest.target.width], [len(manifest.layers)]
    documents, many = [manifest.splits.get(split, manifest.splits["val"]).documents], range(2**40)
    rules: dict[str, list[Any]] = {  # for a table's name and type, the sizes that each dimension may have
        "documents int64": [documents, [7, 10]],
        "conversations int64": [documents],
        "(answers|images) int64": [many, [4]],
        "(keys|copies) int64": [many, [2]],
        "(common_keys|band_bytes|layer_place) int64": [many],
        "token_counts int64": [vocabulary],
        "(embedding|head) (uint16|float16|float32)": [vocabulary, width],
        "head_bias (uint16|float16|float32)": [vocabulary],
        "(mean|std|scale) float32": [layers, width],
        "joint_basis uint16": [layers, width, [manifest.joint_components]],
        r"\w*(levels|codebooks?) float32": [[256], range(65)] if row else [[4, 16, 256]],
        r"(joint_\w+|left|right) float32": [range(1 + width[0])] * 2,
    }
    sizes, *_ = (sizes for pattern, sizes in rules.items() if re.fullmatch(pattern, f"{array} {dtype}"))
    require(len(shape) == len(sizes), *map(operator.contains, sizes, shape), length <= max(1, shape[0]))
    # Its files are decoded in order, and never to more than 256 MB and 100 times what has been read so far.
    stored = accumulate(stamps[layout.shard_key(name, n, len(shape))][0] for n in range(math.ceil(shape[0] / length)))
    decoded = length * math.prod(row) * np.dtype(dtype).itemsize
    require(all(files * decoded <= 2**28 + 100 * size for files, size in enumerate(stored, 1)))


def check_table(manifest: layout.Manifest, split: str, name: str, table: np.ndarray, index_of: Any) -> None:
    """Its numbers, which are not negative, must stay within what they point into. index_of: `Part.index`."""
    require(name not in ("documents", "copies") or table["source"] < len(manifest.sources))
    require(name != "keys" or table["document"] < manifest.splits[split].documents)
    if name in ("answers", "images"):
        lengths, owners = index_of(split)["length"], table["document"]
        require(table["begin"] < table["end"], table["end"] <= lengths[owners])
        require(np.diff(owners) >= 0, name == "images" or np.bincount(owners, minlength=len(lengths)) > 0)
    if name == "documents":
        rows, own = manifest.shard_rows, lookup.own_lengths(table)
        shard, offset = divmod(table["start"], rows)
        require(own > 0, table["length"] <= rows, np.maximum(table["anchors"], table["supervised"]) <= table["length"])
        require(np.isin(shard, manifest.splits[split].shard_numbers()), offset + own <= rows)
        require(np.bincount(shard, own) <= rows)
        # A parent lies before its child in the same shard, and shares fewer tokens, so there is no cycle.
        child, parent = table[table["borrowed"] > 0], table[table["lender"]][table["borrowed"] > 0]
        taken = child["borrowed"] - parent["borrowed"]
        require(taken > 0, taken <= lookup.own_lengths(parent), parent["start"] + taken <= child["start"])
        require(parent["start"] // rows == child["start"] // rows)
        require(not len(child) or not lacks_table(manifest.format_version, "answers"))  # which has a child's mask
