"""Each slot's loss through the frozen head, a chunk of slots at a time.

Full logits for 8,192 slots of a 248,320-word vocabulary are 8 GB. So a chunk's gradient is taken at
once, by hand, while its logits exist: two passes through the head, and only `[slots, width]` is kept.
Weights are applied afterwards, so they may depend on the drafter's own probabilities.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from dflash_shared.store.head import Head

# Overwrites the drafter's and the teacher's log-probabilities, and gives the loss and its gradient by the logits.
Distance = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class SlotLosses:
    """All `[slots]`. Only `loss` carries a gradient."""

    loss: Tensor
    label_probability: Tensor
    correct: Tensor


def slot_losses(
    hidden: Tensor, head: Head, labels: Tensor, teacher: Mapping[str, Tensor], tv: bool = False
) -> SlotLosses:
    """hidden: [slots, width]. KL or total variation to the teacher's stored arrays; cross-entropy if there are none."""
    count = max(1, -(-len(hidden) // head.chunk_rows))
    chunks = torch.arange(len(hidden), device=hidden.device).tensor_split(count)
    return _by_chunks(partial(_chunk, tv=tv), chunks, hidden, head, labels, teacher)


def compiled_slot_losses(most_slots: int) -> Callable[..., SlotLosses]:
    """The same, with every chunk of one size. The last is filled up with copies of a slot."""
    kernel = torch.compile(_chunk, dynamic=False, fullgraph=True)

    def losses(
        hidden: Tensor, head: Head, labels: Tensor, teacher: Mapping[str, Tensor], tv: bool = False
    ) -> SlotLosses:
        size = -(-most_slots // -(-most_slots // head.chunk_rows))
        rows = torch.arange(-(-len(hidden) // size) * size, device=hidden.device).clamp(max=len(hidden) - 1)
        return _by_chunks(partial(kernel, tv=tv), rows.split(size), hidden, head, labels, teacher)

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


def _chunk(hidden: Tensor, head: Head, labels: Tensor, teacher: Mapping[str, Tensor], tv: bool) -> tuple[Tensor, ...]:
    distance = _tv if tv else _kl
    logits = head(hidden)
    cap_slope = 1 - (logits / head.cap).square() if head.cap else None
    logits -= logits.amax(1, keepdim=True)
    label_logit = logits.gather(1, labels[:, None])
    # A CPU's argmax is slow, and float32 logits do not tie.
    correct = label_logit[:, 0] == 0 if head.weight.dtype == torch.float32 else logits.argmax(1) == labels
    if "final_hidden" in teacher:
        log_total = logits.logsumexp(1, keepdim=True)
        loss, gradient = distance(logits.sub_(log_total), head(teacher["final_hidden"]).log_softmax(1))
    elif teacher:
        # Renormalised, since float16 leaves the sum a little off 1.
        log_p = teacher["teacher_logprobs"].float().log_softmax(1)
        loss, log_total, gradient = _in_buckets(distance, logits, teacher["teacher_ids"].long(), log_p)
    else:
        # Cross-entropy is KL to a teacher that is certain of the label.
        certain = (torch.arange(2, device=logits.device) * -1e4).expand(len(labels), 2)
        loss, log_total, gradient = _in_buckets(_kl, logits, labels[:, None], certain)
    if cap_slope is not None:
        gradient *= cap_slope
    gradient = (gradient.to(head.weight.dtype) @ head.weight).float() * head.scale
    return loss, gradient, (label_logit - log_total)[:, 0].exp(), correct


def _in_buckets(distance: Distance, logits: Tensor, ids: Tensor, log_p: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The distance over k tokens and one bucket for the rest. The gradient is built in the logits' own memory.

    logits: [slots, vocabulary], at most 0. ids: [slots, k]. log_p: [slots, k + 1].
    Returns the loss, the log of the softmax's denominator, and the gradient by the logits.
    """
    top = logits.gather(1, ids)
    rest = logits.exp_().scatter_(1, ids, 0.0)
    tail = rest.sum(1, keepdim=True).clamp(min=1e-30)
    buckets = torch.cat([top, tail.log()], 1)
    log_total = buckets.logsumexp(1, keepdim=True)
    loss, excess = distance(buckets - log_total, log_p.clone())
    # The tail's gradient is shared out among its tokens.
    return loss, log_total, rest.mul_(excess[:, -1:] / tail).scatter_(1, ids, excess[:, :-1])


def _kl(log_q: Tensor, log_p: Tensor) -> tuple[Tensor, Tensor]:
    p = log_p.exp()
    return log_p.sub_(log_q).mul_(p).sum(1), log_q.exp_().sub_(p)


def _tv(log_q: Tensor, log_p: Tensor) -> tuple[Tensor, Tensor]:
    q = log_q.exp_()
    shortfall = log_p.exp_().sub_(q)
    loss, slope = shortfall.abs().sum(1) / 2, shortfall.sign_().mul_(-0.5)
    return loss, q.mul_(slope.sub_((slope * q).sum(1, keepdim=True)))
