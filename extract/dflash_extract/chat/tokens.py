"""Holds token ids with their loss mask, and reads and checks the ids that a row supplies."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from dflash_extract.inputs.rows import Unusable, structured

_NO_LOSS = -100  # the label that transformers ignores
_INT32_LIMIT = 2**31


@dataclass(frozen=True)
class Tokens:
    """A document: its token ids, and which of them are supervised."""

    ids: np.ndarray  # [tokens]
    mask: np.ndarray  # [tokens] of bool


def read_token_row(input_ids: Any, loss_mask: Any, labels: Any, attention_mask: Any) -> Tokens:
    """Read a row that is tokenised already. A column that the row lacks is None."""
    ids = whole_numbers(input_ids, "input_ids")
    if loss_mask is not None:
        mask = _read_loss_mask(loss_mask, ids)
    elif labels is not None:
        mask = _mask_from_labels(labels, ids)
    else:
        raise Unusable("input_ids without a loss_mask or labels", "give one 0 or 1 for each token id")
    if attention_mask is None:
        return Tokens(ids, mask)
    # Padding is found by the attention mask and never by its id, which is often that of the stop token.
    is_real = _one_per_token(attention_mask, "attention_mask", ids) != 0
    return Tokens(ids[is_real], mask[is_real])


def whole_numbers(value: Any, name: str) -> np.ndarray:
    """Read the column `name` as integers. Tables may spell them as 1.0, "1" or True."""
    numbers = _as_floats(structured(value))
    if numbers is None or (numbers != numbers.round()).any() or (abs(numbers) >= _INT32_LIMIT).any():
        raise Unusable(f"{name} is not a list of whole numbers", "give one for each token")
    return numbers.astype(np.int64)


def require_in_vocabulary(ids: np.ndarray, vocab_size: int) -> None:
    if ids.min() < 0 or ids.max() >= vocab_size:
        outside = ids[(ids < 0) | (ids >= vocab_size)]
        detail = f"{outside[0]} is not from 0 to {vocab_size - 1}"
        raise Unusable("a token id outside the vocabulary", "use the target's own tokenizer", detail)


def _as_floats(value: Any) -> np.ndarray | None:
    """Convert a flat list of numbers, or return None for anything else."""
    if not isinstance(value, list) or not set(map(type, value)) <= {int, float, bool, str}:
        return None
    try:
        return np.array(value, float)
    except (ValueError, OverflowError):
        return None


def _read_loss_mask(value: Any, ids: np.ndarray) -> np.ndarray:
    mask = _one_per_token(value, "loss_mask", ids)
    wrong = mask[(mask != 0) & (mask != 1)]
    if len(wrong) > 0:
        raise Unusable("loss_mask is not 0s and 1s", "use 1 for supervised tokens", f"it holds {wrong[0]}")
    return mask.astype(bool)


def _mask_from_labels(value: Any, ids: np.ndarray) -> np.ndarray:
    labels = _one_per_token(value, "labels", ids)
    mask = labels != _NO_LOSS
    if (labels[mask] != ids[mask]).any():
        raise Unusable("labels differ from input_ids", "give them unshifted, with -100 where there is no loss")
    return mask


def _one_per_token(value: Any, name: str, ids: np.ndarray) -> np.ndarray:
    numbers = whole_numbers(value, name)
    if len(numbers) != len(ids):
        detail = f"{len(ids)} input_ids but {len(numbers)} {name} values"
        raise Unusable(f"{name} and input_ids differ in length", "give one value for each token", detail)
    return numbers
