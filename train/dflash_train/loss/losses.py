"""Each slot's loss through the frozen head, a chunk of slots at a time.

Full logits for 8,192 slots of a 248,320-word vocabulary are 4 GB in bfloat16. So a chunk's gradient is taken at
once, by hand, while its logits exist: two passes through the head, and only `[slots, width]` is kept.
Weights are applied afterwards, so they may depend on the drafter's own probabilities.

Compiled, a chunk's logits stay in the type of the products, and are float32 only inside a kernel. For that the
scatters stand outside the compiled functions: within one, each would force a float32 copy.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dflash_shared.target_head import Head, top_k
from dflash_train.data.vocabulary import NEVER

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
    multiplicity: Tensor | None = None  # if the head is a sample: how many tokens each of its rows stands for


@dataclass(frozen=True)
class SlotLosses:
    """All `[slots, ...]`. Only `loss` carries a gradient."""

    loss: Tensor
    label_probability: Tensor
    correct: Tensor
    overlap: Tensor  # if the objective asks: 1 - total variation, the chance that a sampled draft is accepted
    candidates: Tensor  # the likeliest rows of the head, as many as the objective asks for


class _Scan(NamedTuple):
    logits: Tensor  # [slots, vocabulary], in the type of the products
    peak: Tensor  # [slots, 1], the highest of them
    correct: Tensor
    candidates: Tensor


class _Distance(NamedTuple):
    loss: Tensor
    overlap: Tensor
    log_total: Tensor  # [slots, 1], the log of the softmax's denominator
    by_logits: Tensor  # the loss's gradient, in the type of the products


class HeadLoss:
    """Computes `SlotLosses`.

    compiled_for: the most slots in a row. If given, every chunk has one size, and is computed by compiled kernels.
    """

    def __init__(self, compiled_for: int | None = None) -> None:
        def prepared(kernel: Any) -> Any:
            return torch.compile(kernel, dynamic=False, fullgraph=True) if compiled_for else kernel

        self._most_slots = compiled_for
        self._scan = prepared(_scan)
        self._over_buckets = prepared(_over_buckets)
        self._over_vocabulary = prepared(_over_vocabulary)

    def __call__(self, slots: Slots, head: Head, watch: Watcher | None = None) -> SlotLosses:
        results = []
        with torch.no_grad():
            for rows in self._chunks(slots.labels, head):
                teacher = {name: each[rows] for name, each in slots.teacher.items()}
                chunk = replace(slots, hidden=slots.hidden[rows], labels=slots.labels[rows], teacher=teacher)
                results.append(self._of_chunk(chunk, head, watch))
        by_hidden, loss, *others = (torch.cat(parts)[: len(slots.labels)] for parts in zip(*results, strict=True))
        return SlotLosses(_WithGradient.apply(slots.hidden, loss, by_hidden, head.scale), *others)

    def _chunks(self, labels: Tensor, head: Head) -> tuple[Tensor, ...]:
        """The numbers of each chunk's slots."""
        count = len(labels)
        if not self._most_slots:
            return torch.arange(count, device=labels.device).tensor_split(max(1, math.ceil(count / head.chunk_rows)))
        most_rows = head.chunk_rows * 4 // head.weight.itemsize  # as many bytes, since no logit is kept in float32
        size = math.ceil(self._most_slots / math.ceil(self._most_slots / most_rows))
        numbers = torch.arange(math.ceil(count / size) * size, device=labels.device)
        return numbers.clamp(max=count - 1).split(size)  # copies of a slot fill the last one up

    def _of_chunk(self, chunk: Slots, head: Head, watch: Watcher | None) -> tuple[Tensor, ...]:
        """The gradient by the head's scaled input, and then the fields of `SlotLosses`."""
        if not chunk.teacher:
            chunk = _with_certain_teacher(chunk)
        scan = self._scan(chunk, head)
        label_logit = scan.logits.gather(1, chunk.labels[:, None])
        if "final_hidden" in chunk.teacher:
            distance = self._over_vocabulary(scan.logits, chunk, head)
        else:
            ids = chunk.teacher["teacher_ids"].long()
            named_logits = scan.logits.gather(1, ids)
            other_logits = scan.logits.scatter_(1, ids, NEVER)
            distance, by_named = self._over_buckets(named_logits, other_logits, scan.peak, chunk, head.cap)
            distance.by_logits.scatter_(1, ids, by_named)
        log_label = (label_logit - distance.log_total)[:, 0]
        loss = distance.loss.lerp(-log_label, chunk.objective.ce_share)
        label_probability = log_label.exp()
        if watch:
            watch(label_probability, distance.by_logits)
        by_hidden = distance.by_logits @ head.weight
        return by_hidden, loss, label_probability, scan.correct, distance.overlap, scan.candidates


class _WithGradient(torch.autograd.Function):
    """Gives losses back as they are, with `scale * by_hidden` as their derivative by `hidden`."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, loss: Tensor, by_hidden: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(by_hidden)
        ctx.scale = scale
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, by_loss: Tensor) -> tuple[Tensor | None, ...]:
        (by_hidden,) = ctx.saved_tensors
        return by_hidden * (ctx.scale * by_loss[:, None]), None, None, None


def _with_certain_teacher(slots: Slots) -> Slots:
    """Cross-entropy is KL from a teacher that is certain of the label."""
    certain = torch.arange(2, device=slots.labels.device) * NEVER
    teacher = {"teacher_ids": slots.labels[:, None], "teacher_logprobs": certain.expand(len(slots.labels), 2)}
    return replace(slots, teacher=teacher, objective=replace(slots.objective, ce_share=0.0))


def _scan(slots: Slots, head: Head) -> _Scan:
    """The logits, and all that needs to know which of them are the highest."""
    labels, wanted = slots.labels[:, None], slots.objective.candidates
    logits = head.rounded_logits(slots.hidden)
    if logits.dtype == torch.float32:  # these do not tie, and a CPU's argmax is slow
        peak = logits.amax(1, keepdim=True)
        correct = logits.gather(1, labels) == peak
    else:
        best = logits.argmax(1, keepdim=True)
        peak = logits.gather(1, best)
        correct = best == labels
    candidates = top_k(logits, wanted)[1] if wanted else labels[:, :0]
    return _Scan(logits, peak.float(), correct[:, 0], candidates)


def _over_buckets(
    named_logits: Tensor, other_logits: Tensor, peak: Tensor, slots: Slots, cap: float | None
) -> tuple[_Distance, Tensor]:
    """The distance over the teacher's k tokens and one bucket for all others, and its gradient by the k logits.

    named_logits: [slots, k]. other_logits: [slots, vocabulary], `NEVER` at those k; it may be overwritten.
    """
    ids, objective = slots.teacher["teacher_ids"].long(), slots.objective
    named, others = named_logits.float(), other_logits.float()
    named_slope, other_slope = _cap_slope(named, cap), _cap_slope(others, cap)
    named = named - peak
    masses = others.sub_(peak).exp_()
    if slots.multiplicity is not None:
        named = (named + slots.multiplicity[ids].log()).clamp(min=NEVER)
        masses *= slots.multiplicity
    tail = masses.sum(1, keepdim=True).clamp(min=1e-30)

    buckets = torch.cat([named, tail.log()], 1)
    log_total = buckets.logsumexp(1, keepdim=True)
    # Renormalised, since float16 leaves the sum a little off 1.
    log_p = slots.teacher["teacher_logprobs"].float().log_softmax(1)
    loss, overlap, by_buckets = _compare(buckets - log_total, log_p, objective)

    by_others = masses.mul_(by_buckets[:, -1:] / tail)  # the tail's gradient is shared out among its tokens
    all_ids = torch.arange(others.shape[1], device=others.device)
    by_others = _finished_gradient(by_others, all_ids, other_slope, slots).to(other_logits.dtype)
    by_named = _finished_gradient(by_buckets[:, :-1], ids, named_slope, slots).to(other_logits.dtype)
    return _Distance(loss, overlap, log_total + peak, by_others), by_named


def _over_vocabulary(logits: Tensor, slots: Slots, head: Head) -> _Distance:
    """The distance from the exact teacher. `logits` may be overwritten."""
    final = slots.teacher["final_hidden"]
    target_head = replace(head, weight=head.weight[:, : final.shape[1]])  # without any columns that a drafter added
    own = logits.float()
    slope = _cap_slope(own, head.cap)
    log_total = own.logsumexp(1, keepdim=True)
    loss, overlap, gradient = _compare(own.sub_(log_total), target_head(final).log_softmax(1), slots.objective)
    all_ids = torch.arange(own.shape[1], device=own.device)
    return _Distance(loss, overlap, log_total, _finished_gradient(gradient, all_ids, slope, slots).to(logits.dtype))


def _cap_slope(logits: Tensor, cap: float | None) -> Tensor | None:
    """The derivative of capped logits by uncapped ones."""
    return 1 - (logits / cap).square() if cap else None


def _finished_gradient(gradient: Tensor, ids: Tensor, cap_slope: Tensor | None, slots: Slots) -> Tensor:
    """Add the label's own term of a mixed-in cross-entropy, and go back through the cap. ids: each column's row."""
    if slots.objective.ce_share:
        gradient -= slots.objective.ce_share * (ids == slots.labels[:, None])
    if cap_slope is not None:
        gradient *= cap_slope
    return gradient


def _compare(log_q: Tensor, log_p: Tensor, objective: Objective) -> tuple[Tensor, Tensor, Tensor]:
    """The drafter's and the teacher's log-probabilities, which are overwritten, to loss, overlap and gradient.

    The gradient is by the logits. Of a mixed-in cross-entropy it holds the term q, and lacks the label's.
    """
    overlap = log_q.minimum(log_p).exp_().sum(1) if objective.overlap else log_q.new_zeros(len(log_q), 0)
    q = log_q.exp() if objective.ce_share else None
    loss, gradient = _tv(log_q, log_p) if objective.tv else _kl(log_q, log_p)
    if q is not None:
        gradient.lerp_(q, objective.ce_share)
    return loss, overlap, gradient


def _kl(log_q: Tensor, log_p: Tensor) -> tuple[Tensor, Tensor]:
    p = log_p.exp()
    loss = log_p.sub_(log_q).mul_(p).sum(1)
    return loss, log_q.exp_().sub_(p)


def _tv(log_q: Tensor, log_p: Tensor) -> tuple[Tensor, Tensor]:
    q = log_q.exp_()
    shortfall = log_p.exp_().sub_(q)
    loss = shortfall.abs().sum(1) / 2
    by_q = shortfall.sign_().mul_(-0.5)
    return loss, q.mul_(by_q.sub_((by_q * q).sum(1, keepdim=True)))
