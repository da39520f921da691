"""The teacher: the target's next-token distribution, cut to its top k tokens and the mass of the rest (the tail)."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from dflash_extract.engines.compiling import compiled
from dflash_shared.target_head import LMHead, top_k

_LOG_ZERO = -6e4  # finite in float16, so that no reader meets 0 * inf


class TopKTeacher:
    """Computes the teacher from the LM head's input, a chunk of tokens at a time, since full logits take gigabytes."""

    def __init__(self, lm_head: LMHead, k: int, *, is_compiled: bool) -> None:
        self._chunk_tokens = lm_head.chunk_tokens
        self._teach_chunk: Callable[[Tensor], tuple[Tensor, Tensor]] = partial(_teach_chunk, lm_head=lm_head, k=k)
        if is_compiled:
            self._teach_chunk = compiled(self._teach_chunk, dynamic_dim=0)

    def __call__(self, final: Tensor) -> tuple[Tensor, Tensor]:
        """final: [tokens, hidden]. Returns ids `[tokens, k]` and logprobs `[tokens, k + 1]`, with the tail last."""
        results = [self._teach_chunk(chunk) for chunk in final.split(self._chunk_tokens)]
        ids, logprobs = zip(*results, strict=True)
        return torch.cat(ids), torch.cat(logprobs)


def _teach_chunk(final: Tensor, lm_head: LMHead, k: int) -> tuple[Tensor, Tensor]:
    logits = lm_head(final)  # [tokens, vocabulary]
    top_logits, ids = top_k(logits, k)
    # The tail is summed directly, which stays accurate where 1 - sum(top) would round to nothing. Its terms are
    # taken relative to the k-th logit, so that none of them is above 1.
    kth_logit = top_logits[:, -1:]
    if torch.compiler.is_compiling():
        # A scatter would make the compiler store all the logits in float32, so the tail is picked by value.
        # A logit of the tail that ties with the k-th adds exp(0) = 1.
        below = torch.where(logits < kth_logit, (logits - kth_logit).exp(), 0.0).sum(1, keepdim=True)
        ties = (logits >= kth_logit).sum(1, keepdim=True) - k
        tail_sum = (below + ties).clamp(min=0)
    else:
        tail_sum = logits.sub_(kth_logit).exp_().scatter_(1, ids, 0.0).sum(1, keepdim=True)
    tail_logit = tail_sum.log() + kth_logit
    logprobs = torch.cat([top_logits, tail_logit], 1).log_softmax(1)
    return ids.int(), logprobs.clamp(min=_LOG_ZERO).half()
