"""Each slot's loss through the frozen head, a chunk of slots at a time.

Full logits for 8,192 slots of a 248,320-word vocabulary are 8 GB. So a chunk's gradient is taken at
once, by hand, while its logits exist: two passes through the head, and only `[slots, width]` is kept.
Weights are applied afterwards, so they may depend on the drafter's own probabilities.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dflash_shared.store.head import Head


@dataclass(frozen=True)
class SlotLosses:
    """All `[slots]`. Only `loss` carries a gradient."""

    loss: Tensor
    label_probability: Tensor
    correct: Tensor


def slot_losses(hidden: Tensor, head: Head, labels: Tensor, teacher: Mapping[str, Tensor]) -> SlotLosses:
    """hidden: [slots, width]. KL to the teacher's stored arrays, or cross-entropy if there are none."""
    count = max(1, -(-len(hidden) // head.chunk_rows))
    chunks = torch.arange(len(hidden), device=hidden.device).tensor_split(count)
    return _by_chunks(_chunk, chunks, hidden, head, labels, teacher)


def compiled_slot_losses(most_slots: int) -> Callable[..., SlotLosses]:
    """The same, with every chunk of one size. The last is filled up with copies of a slot."""
    kernel = torch.compile(_chunk, dynamic=False, fullgraph=True)

    def losses(hidden: Tensor, head: Head, labels: Tensor, teacher: Mapping[str, Tensor]) -> SlotLosses:
        size = -(-most_slots // -(-most_slots // head.chunk_rows))
        rows = torch.arange(-(-len(hidden) // size) * size, device=hidden.device).clamp(max=len(hidden) - 1)
        return _by_chunks(kernel, rows.split(size), hidden, head, labels, teacher)

    return losses


def _by_chunks(
    kernel: Callable[..., tuple[Tensor, ...]],
    chunks: Sequence[Tensor],
    hidden: Tensor,
    head: Head,
    labels: Tensor,
    teacher: Mapping[str, Tensor],
) -> SlotLosses:
    with torch.no_grad():
        results = [
            kernel(hidden[rows], head, labels[rows], {n: t[rows] for n, t in teacher.items()}) for rows in chunks
        ]
    loss, gradient, probability, correct = (torch.cat(parts)[: len(hidden)] for parts in zip(*results, strict=True))
    # The second term is zero, and its derivative is `gradient`.
    return SlotLosses(loss + ((hidden - hidden.detach()) * gradient).sum(1), probability, correct)


def _chunk(hidden: Tensor, head: Head, labels: Tensor, teacher: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
    logits = head(hidden)
    cap_slope = 1 - (logits / head.cap).square() if head.cap else None
    logits -= logits.amax(1, keepdim=True)
    label_logit = logits.gather(1, labels[:, None])
    # A CPU's argmax is slow, and float32 logits do not tie.
    correct = label_logit[:, 0] == 0 if head.weight.dtype == torch.float32 else logits.argmax(1) == labels
    if "final_hidden" in teacher:
        loss, log_total, gradient = _full_kl(logits, head(teacher["final_hidden"]).log_softmax(1))
    elif teacher:
        # Renormalised, since float16 leaves the sum a little off 1.
        log_p = teacher["teacher_logprobs"].float().log_softmax(1)
        loss, log_total, gradient = _bucket_kl(logits, teacher["teacher_ids"].long(), log_p)
    else:
        # Cross-entropy is KL to a teacher that is certain of the label.
        certain = (torch.arange(2, device=logits.device) * -1e4).expand(len(labels), 2)
        loss, log_total, gradient = _bucket_kl(logits, labels[:, None], certain)
    if cap_slope is not None:
        gradient *= cap_slope
    gradient = (gradient.to(head.weight.dtype) @ head.weight).float() * head.scale
    return loss, gradient, (label_logit - log_total)[:, 0].exp(), correct


def _bucket_kl(logits: Tensor, ids: Tensor, log_p: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """KL over k tokens and one bucket for the rest. The gradient is built in the logits' own memory.

    logits: [slots, vocabulary], at most 0. ids: [slots, k]. log_p: [slots, k + 1].
    Returns the loss, the log of the softmax's denominator, and the gradient by the logits.
    """
    top = logits.gather(1, ids)
    rest = logits.exp_().scatter_(1, ids, 0.0)
    tail = rest.sum(1, keepdim=True).clamp(min=1e-30)
    buckets = torch.cat([top, tail.log()], 1)
    log_total = buckets.logsumexp(1, keepdim=True)
    log_q, p = buckets - log_total, log_p.exp()
    excess = log_q.exp() - p  # by bucket; the tail's is shared out among its tokens
    gradient = rest.mul_(excess[:, -1:] / tail).scatter_(1, ids, excess[:, :-1])
    return (p * (log_p - log_q)).sum(1), log_total, gradient


def _full_kl(logits: Tensor, log_p: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    log_total = logits.logsumexp(1, keepdim=True)
    log_q, p = logits.sub_(log_total), log_p.exp()
    return log_p.sub_(log_q).mul_(p).sum(1), log_total, log_q.exp_().sub_(p)
