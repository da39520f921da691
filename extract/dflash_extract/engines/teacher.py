"""The teacher: the target's next-token distribution, cut to its top k tokens and the mass of the rest (the tail)."""

import torch
from torch import Tensor

from dflash_shared.target_head import LMHead, top_k


def top_k_teacher(final: Tensor, lm_head: LMHead, k: int) -> tuple[Tensor, Tensor]:
    """final: [tokens, hidden]. Returns ids `[tokens, k]` and logprobs `[tokens, k + 1]`, with the tail last."""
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
    return ids.int(), logprobs.clamp(min=-6e4).half()  # which is finite in float16, so that no reader meets 0 * inf
