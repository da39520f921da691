"""Each slot's loss through the frozen head, a chunk of slots at a time.

Full logits for 8,192 slots of a 248,320-word vocabulary are 8 GB. So a chunk's gradient is taken at
once, by hand, while its logits exist: two passes through the head, and only `[slots, width]` is kept.
Weights are applied afterwards, so they may depend on the drafter's own probabilities.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from dflash_shared.store.head import Head, top_k

# Overwrites the drafter's and the teacher's log-probabilities, and gives the loss and its gradient by the logits.
Distance = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
Watcher = Callable[[Tensor, Tensor], None]  # of each chunk's label probabilities and gradient by the logits


@dataclass(frozen=True)
class Objective:
    """What a pass through the head computes. Without a teacher the loss is cross-entropy."""

    tv: bool = False  # in place of KL
    ce_share: float = 0.0
    overlap: bool = False
    candidates: int = 0


@dataclass(frozen=True)
class Slots:
    """The labelled slots of a row. Labels and the teacher's ids count within the rows of the head."""

    hidden: Tensor  # [slots, width]
    labels: Tensor
    teacher: Mapping[str, Tensor]  # its stored arrays
    objective: Objective = field(default_factory=Objective)


@dataclass(frozen=True)
class SlotLosses:
    """All `[slots, ...]`. Only `loss` carries a gradient."""

    loss: Tensor
    label_probability: Tensor
    correct: Tensor
    overlap: Tensor  # if the objective asks: 1 - total variation, the chance that a sampled draft is accepted
    candidates: Tensor  # the likeliest rows of the head, as many as the objective asks for


ThroughHead = Callable[[Slots, Head, Watcher | None], SlotLosses]


def slot_losses(slots: Slots, head: Head, watch: Watcher | None = None) -> SlotLosses:
    count = max(1, -(-len(slots.hidden) // head.chunk_rows))
    chunks = torch.arange(len(slots.hidden), device=slots.hidden.device).tensor_split(count)
    return _by_chunks(_chunk, chunks, slots, head, watch)


def compiled_slot_losses(most_slots: int) -> ThroughHead:
    """The same, with every chunk of one size. The last is filled up with copies of a slot."""
    kernel = torch.compile(_chunk, dynamic=False, fullgraph=True)

    def losses(slots: Slots, head: Head, watch: Watcher | None = None) -> SlotLosses:
        size, count = -(-most_slots // -(-most_slots // head.chunk_rows)), len(slots.hidden)
        rows = torch.arange(-(-count // size) * size, device=slots.hidden.device).clamp(max=count - 1)
        return _by_chunks(kernel, rows.split(size), slots, head, watch)

    return losses


def _by_chunks(
    kernel: Callable[..., tuple[Tensor, ...]], chunks: Sequence[Tensor], slots: Slots, head: Head, watch: Watcher | None
) -> SlotLosses:
    hidden, results = slots.hidden, []
    with torch.no_grad():
        for rows in chunks:
            teacher = {name: each[rows] for name, each in slots.teacher.items()}
            by_logits, *outputs = kernel(hidden[rows], head, slots.labels[rows], teacher, slots.objective)
            results.append(outputs)
            if watch:
                watch(outputs[2], by_logits)
            del by_logits  # before the next chunk's are made
    loss, gradient, *others = (torch.cat(parts)[: len(hidden)] for parts in zip(*results, strict=True))
    # The second term is zero, and its derivative is `gradient`.
    return SlotLosses(loss + ((hidden - hidden.detach()) * gradient).sum(1), *others)


def _chunk(
    hidden: Tensor, head: Head, labels: Tensor, teacher: Mapping[str, Tensor], objective: Objective
) -> tuple[Tensor, ...]:
    logits, labels = head(hidden), labels[:, None]
    cap_slope = 1 - (logits / head.cap).square() if head.cap else None
    logits -= logits.amax(1, keepdim=True)
    label_logit = logits.gather(1, labels)
    # A CPU's argmax is slow, and float32 logits do not tie.
    correct = label_logit[:, 0] == 0 if head.weight.dtype == torch.float32 else logits.argmax(1) == labels[:, 0]
    candidates = top_k(logits, objective.candidates)[1] if objective.candidates else labels[:, :0]
    share, overlaps = objective.ce_share if teacher else 0.0, [label_logit[:, :0]]

    def distance(log_q: Tensor, log_p: Tensor) -> tuple[Tensor, Tensor]:
        if objective.overlap:
            overlaps.append(log_q.minimum(log_p).exp_().sum(1))
        q = log_q.exp() if share else None
        loss, gradient = (_tv if objective.tv else _kl)(log_q, log_p)
        return loss, gradient if q is None else gradient.lerp_(q, share)

    if "final_hidden" in teacher:
        log_total = logits.logsumexp(1, keepdim=True)
        final = teacher["final_hidden"]
        exact = replace(head, weight=head.weight[:, : final.shape[1]])  # without any columns that a drafter added
        loss, gradient = distance(logits.sub_(log_total), exact(final).log_softmax(1))
    elif teacher:
        # Renormalised, since float16 leaves the sum a little off 1.
        log_p = teacher["teacher_logprobs"].float().log_softmax(1)
        loss, log_total, gradient = _in_buckets(distance, logits, teacher["teacher_ids"].long(), log_p)
    else:
        # Cross-entropy is KL to a teacher that is certain of the label.
        certain = (torch.arange(2, device=logits.device) * -1e4).expand(len(labels), 2)
        loss, log_total, gradient = _in_buckets(distance, logits, labels, certain)
    log_label = (label_logit - log_total)[:, 0]
    if share:
        loss = loss.lerp(-log_label, share)
        gradient.scatter_add_(1, labels, torch.full_like(label_logit, -share))
    if cap_slope is not None:
        gradient *= cap_slope
    by_logits = gradient.to(head.weight.dtype)
    by_hidden = (by_logits @ head.weight).float() * head.scale
    return by_logits, loss, by_hidden, log_label.exp(), correct, overlaps[-1], candidates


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
