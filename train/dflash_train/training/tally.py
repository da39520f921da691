"""The sums that a step needs, from each row to all ranks.

They stay on the device until the end and then travel as one tensor, so that a step waits for its device only once.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from dflash_train.data.batches import PackedRow
from dflash_train.runtime.ranks import Ranks
from dflash_train.training.forward import RowResult


class Tally(NamedTuple):
    """Sums over one row or several."""

    weighted_loss: Tensor
    weight: Tensor
    correct: Tensor  # by slot
    labelled: Tensor  # by slot
    tokens: Tensor
    flops: Tensor


def row_tally(row: PackedRow, result: RowResult, weighted_loss: Tensor) -> Tally:
    """Sum up one row. A row that only keeps its rank in step with the others counts for nothing."""
    tally = Tally(
        weighted_loss=weighted_loss.detach(),
        weight=result.weight.sum(),
        correct=result.correct.sum(0),
        labelled=row.blocks.labelled.sum(0).to(weighted_loss.device),
        tokens=weighted_loss.new_full((), len(row.blocks.positions)),
        flops=weighted_loss.new_full((), row.flops),
    )
    return Tally(*[field * row.is_real for field in tally])


def sum_over_ranks(tallies: list[Tally], squared_norm: Tensor, ranks: Ranks) -> tuple[Tally, float]:
    """Add up the tallies of all ranks' rows, and their shares of the gradient's squared norm, in one all-reduce.

    Every rank must call this. The results are on the host.
    """
    own_sums = [torch.stack(field).sum(0) for field in zip(*tallies, strict=True)]
    own_sums.append(squared_norm)
    joined = torch.cat([tensor.flatten().float() for tensor in own_sums])
    totals = ranks.all_reduce(joined).cpu()
    *fields, total_squared_norm = totals.split([tensor.numel() for tensor in own_sums])
    return Tally(*fields), total_squared_norm.item()
