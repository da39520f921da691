"""The shape and dtype that one token has in each of a split's arrays."""

from typing import NamedTuple

from dflash_shared.store import layout
from dflash_shared.store.codecs import joint_columns, stored_row
from dflash_shared.store.layout import Manifest


class RowFormat(NamedTuple):
    """What one token takes up in an array."""

    shape: tuple[int, ...]  # empty for a single number
    dtype: str


def split_arrays(manifest: Manifest, split: str) -> dict[str, RowFormat]:
    """Return the arrays of a split that have one row for each token, by name."""
    width = manifest.target.width
    joint_bytes = manifest.principal_bytes or joint_columns(manifest.joint_components)
    other_formats = {
        "tokens": RowFormat((), "int32"),
        "loss_mask": RowFormat((), "bool"),
        layout.JOINT_ARRAY: RowFormat((joint_bytes,), "uint8"),
        "teacher_ids": RowFormat((manifest.top_k,), "int32"),
        "teacher_logprobs": RowFormat((manifest.top_k + 1,), "float16"),
        "final_hidden": RowFormat((width,), "uint16"),
    }
    names = (*layout.PLANNED, *manifest.state_arrays(split, manifest.layers), *manifest.teacher_arrays())
    return {name: other_formats.get(name) or _layer_format(manifest, split) for name in names}


def _layer_format(manifest: Manifest, split: str) -> RowFormat:
    columns, dtype = stored_row(manifest.splits[split].codec, manifest.target.width)
    return RowFormat((columns,), dtype)
