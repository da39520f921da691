"""The teacher: the target's next-token distribution, cut to its top k tokens and the mass of the rest."""

from functools import partial

import torch
from torch import Tensor

from dflash_extract.target.compiling import compiled
from dflash_shared.target_head import Head, top_k

_LOG_ZERO = -6e4  # finite in float16, so that no reader meets 0 * inf


class TopKTeacher:
    def __init__(self, head: Head, k: int, *, is_compiled: bool) -> None:
        self._chunk_rows = head.chunk_rows
        of_chunk = partial(_of_chunk, head=head, k=k)
        self._of_chunk = compiled(of_chunk, varying=0) if is_compiled else of_chunk

    def __call__(self, final: Tensor) -> tuple[Tensor, Tensor]:
        """final: [rows, width]. Returns ids `[rows, k]` and log-probabilities `[rows, k + 1]`, the tail's last."""
        ids, logprobs = zip(*map(self._of_chunk, final.split(self._chunk_rows)), strict=True)
        return torch.cat(ids), torch.cat(logprobs)


def _of_chunk(final: Tensor, head: Head, k: int) -> tuple[Tensor, Tensor]:
    logits = head(final)
    top, ids = top_k(logits, k)
    last = top[:, -1:]
    # The tail is summed itself, which keeps it accurate where 1 - sum(top) would round to nothing.
    if torch.compiler.is_compiling():
        # A scatter would make the compiler store all the logits in float32. Those that tie with the last count 1 each.
        below = torch.where(logits < last, (logits - last).exp(), 0.0).sum(1, keepdim=True)
        tied = (logits >= last).sum(1, keepdim=True) - k
        share = (below + tied).clamp(min=0)
    else:
        share = logits.sub_(last).exp_().scatter_(1, ids, 0.0).sum(1, keepdim=True)
    tail = share.log() + last
    return ids.int(), torch.cat([top, tail], 1).log_softmax(1).clamp(min=_LOG_ZERO).half()
