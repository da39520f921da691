"""Grouping documents into batches for the target. Each function takes the documents' lengths and gives their indices.

The longest documents come first, so that a lack of memory shows at once.
"""

from collections.abc import Sequence

_MAX_PADDING_SHARE = 0.1


def default_batch_tokens(device_type: str) -> int:
    return 16384 if device_type == "cuda" else 2048


def packed_batches(lengths: Sequence[int], batch_tokens: int) -> list[list[int]]:
    """Put each document in the first batch that has room for it. All but the last batch end up nearly full."""
    batches: list[list[int]] = []
    room: list[int] = []
    for index in _longest_first(lengths):
        for number, batch in enumerate(batches):
            if lengths[index] <= room[number]:
                batch.append(index)
                room[number] -= lengths[index]
                break
        else:
            batches.append([index])
            room.append(batch_tokens - lengths[index])
    return batches


def padded_batches(lengths: Sequence[int], batch_tokens: int, boundary: int | None = None) -> list[list[int]]:
    """Group documents of similar length, for rows that are padded to the batch's longest.

    A document that is no longer than `boundary` is never padded beyond it.
    """
    batches: list[list[int]] = []
    real_tokens = 0  # in the last batch
    for index in _longest_first(lengths):
        length = lengths[index]
        if batches:
            longest = lengths[batches[-1][0]]
            padded_tokens = (len(batches[-1]) + 1) * longest
            crosses_boundary = boundary is not None and length <= boundary < longest
            is_wasteful = real_tokens + length < (1 - _MAX_PADDING_SHARE) * padded_tokens
            if padded_tokens <= batch_tokens and not crosses_boundary and not is_wasteful:
                batches[-1].append(index)
                real_tokens += length
                continue
        batches.append([index])
        real_tokens = length
    return batches


def _longest_first(lengths: Sequence[int]) -> list[int]:
    return sorted(range(len(lengths)), key=lambda index: -lengths[index])
