"""Pure decisions made before the target runs: layers, the split, shards and batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from dflash_shared.errors import DFlashError
from dflash_shared.settings import shown

MAX_VAL_DOCUMENTS = 2000
_MAX_PADDING = 0.1


@dataclass(frozen=True)
class SplitPlan:
    members: np.ndarray  # positions in the corpus
    starts: np.ndarray  # each member's first row in the split's arrays
    shards: int


def anchor_layers(asked: list[int] | None, num_layers: int) -> list[int]:
    last = num_layers - 2  # transformers and the engines give the last layer's output only after the final norm
    if last < 0:
        raise DFlashError("the target has a single layer, and the last cannot be an anchor layer; give a deeper one")
    if asked is None:
        first, deepest = (1, num_layers - 3) if num_layers >= 4 else (0, last)
        return sorted({round(first + step * (deepest - first) / 4) for step in range(5)})
    if not asked or len(set(asked)) < len(asked) or not all(0 <= layer <= last for layer in asked):
        raise DFlashError(
            f"--layers {shown(asked)} does not fit a target of {num_layers} layers; "
            f"give different ids from 0 to {last} (the last layer cannot be used)"
        )
    return sorted(asked)


def held_out(hashes: np.ndarray, families: np.ndarray, fraction: float, held_before: int = 0) -> np.ndarray:
    """Which documents are for validation. A conversation's go together, except one that has a copy in training."""
    count = min(max(1, round(fraction * len(hashes))), MAX_VAL_DOCUMENTS - held_before)
    if fraction in (0, 1) or count < 1:
        return np.full(len(hashes), fraction == 1)
    _, member_of, sizes = np.unique(families, return_inverse=True, return_counts=True)
    sizes[sizes > max(count, 2 * np.median(sizes))] = 0  # a row with many copies would be the whole split
    chosen = (sizes > 0) & (sizes.cumsum() - sizes < count)
    chosen[-1] &= not chosen.all()  # something is left to train on
    held = chosen[member_of]
    return held & ~np.isin(hashes, hashes[~held])


def place(members: np.ndarray, lengths: Sequence[int], shard_tokens: int, shard_rows: int) -> SplitPlan:
    """Fill shards with whole documents, in order."""
    starts = []
    shard = used = 0
    for length in lengths:
        if used + length > shard_tokens:
            shard, used = shard + 1, 0
        starts.append(shard * shard_rows + used)
        used += length
    return SplitPlan(members, np.array(starts, np.int64), shard + 1 if starts else 0)


def packed_batches(lengths: Sequence[int], batch_tokens: int) -> list[list[int]]:
    """Put each document, longest first, in the first batch that has room. All but the last end up nearly full."""
    batches: list[list[int]] = []
    room: list[int] = []
    for index in sorted(range(len(lengths)), key=lambda each: -lengths[each]):
        chosen = next((number for number, left in enumerate(room) if lengths[index] <= left), len(room))
        if chosen == len(room):
            batches.append([])
            room.append(batch_tokens)
        batches[chosen].append(index)
        room[chosen] -= lengths[index]
    return batches


def padded_batches(lengths: Sequence[int], batch_tokens: int, boundary: int | None = None) -> Iterator[list[int]]:
    """Group documents of like length, longest first so that a lack of memory shows at once.

    None that is within `boundary` is padded beyond it.
    """
    batch: list[int] = []
    real = 0
    for index in sorted(range(len(lengths)), key=lambda each: -lengths[each]):
        padded = (len(batch) + 1) * lengths[batch[0]] if batch else 0
        crosses = batch and boundary and lengths[index] <= boundary < lengths[batch[0]]
        if crosses or padded > batch_tokens or real + lengths[index] < (1 - _MAX_PADDING) * padded:
            yield batch
            batch, real = [], 0
        batch.append(index)
        real += lengths[index]
    if batch:
        yield batch


def default_batch_tokens(device_type: str) -> int:
    return 16384 if device_type == "cuda" else 2048
