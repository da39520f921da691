"""The teacher: the target's next-token distribution, cut to its top k tokens and the mass of the rest."""

import torch
from torch import Tensor

from dflash_shared.store.head import Head, top_k

_LOG_ZERO = -6e4  # finite in float16, so that no reader meets 0 * inf


def top_k_teacher(final: Tensor, head: Head, k: int) -> tuple[Tensor, Tensor]:
    """final: [rows, width]. Returns ids `[rows, k]` and log-probabilities `[rows, k + 1]`, the tail's last."""
    all_ids, all_logprobs = [], []
    for chunk in final.split(head.chunk_rows):
        logits = head(chunk)
        top, ids = top_k(logits, k)
        # Summing the tail itself keeps it accurate where 1 - sum(top) would round to nothing.
        last = top[:, -1:]
        tail = logits.sub_(last).exp_().scatter_(1, ids, 0.0).sum(1, keepdim=True).log() + last
        all_ids.append(ids.int())
        all_logprobs.append(torch.cat([top, tail], 1).log_softmax(1).clamp(min=_LOG_ZERO).half())
    return torch.cat(all_ids), torch.cat(all_logprobs)
