"""How far the drafter's distribution is from the teacher's, and that distance's gradient with respect to the logits.

With q for the drafter's softmax and p for the teacher's distribution:

    distance          value                     gradient with respect to the logits
    KL divergence     sum(p * (log p - log q))  q - p
    total variation   sum(|p - q|) / 2          q * (g - sum(g * q)), where g = -sign(p - q) / 2
    cross-entropy     -log q[label]             q, less 1 at the label

A top-k teacher knows only its k likeliest tokens, and the total probability of the rest. So p and q are compared over
k + 1 buckets: one for each of those tokens, and a last one, the tail, for all others. That teaches the drafter how
much probability belongs outside the top k, and leaves it free to choose where.

Autograd is off here, and arithmetic is done in place, because every [slots, vocabulary] tensor is large.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from dflash_shared.target_head import LMHead
from dflash_train.data.vocabulary import IMPOSSIBLE_LOGIT

_SMALLEST_TAIL = 1e-30  # an empty tail would have no logarithm


@dataclass(frozen=True)
class Objective:
    """What a pass through the LM head computes. The default is the KL divergence from the teacher, and nothing more."""

    tv: bool = False  # use total variation in place of KL
    tv_scale: float = 1.0  # 2 makes total variation the L1 distance
    ce_share: float = 0.0  # mix in this share of cross-entropy to the label
    overlap: bool = False  # also return `SlotLosses.overlap`
    candidates: int = 0  # also return this many `SlotLosses.candidates`


@dataclass(frozen=True)
class Slots:
    """The labelled slots of a packed sequence. A slot is a place in a block, where one token is drafted.

    `teacher` holds one of three things:
    - `teacher_ids` [slots, k] and `teacher_logprobs` [slots, k + 1]: the target's k likeliest tokens, and a last
      bucket with the probability of all other tokens together.
    - `final_hidden` [slots, hidden size]: the target's last state, from which the LM head gives its exact distribution.
    - Nothing. The loss is then cross-entropy to the labels.

    Labels and teacher ids index the rows of the LM head. They are token ids unless it is a sample of the vocabulary.
    """

    hidden: Tensor  # [slots, hidden size], the drafter's output
    labels: Tensor  # [slots]
    teacher: Mapping[str, Tensor]
    objective: Objective = field(default_factory=Objective)
    multiplicity: Tensor | None = None  # if the LM head is a sample: how many tokens each of its rows stands for


class Distance(NamedTuple):
    """The distance at each slot of a chunk."""

    loss: Tensor  # [slots], without any cross-entropy that is mixed in
    overlap: Tensor  # [slots], or empty if the objective does not ask for it
    log_normaliser: Tensor  # [slots, 1], the log of the softmax's denominator
    grad_logits: Tensor  # [slots, vocabulary], in the logits' dtype, and with the mixed-in cross-entropy


def top_k_distance(
    named_logits: Tensor, tail_logits: Tensor, peak: Tensor, slots: Slots, cap: float | None
) -> tuple[Distance, Tensor]:
    """Compare over the k tokens that the teacher names, and the tail.

    named_logits: [slots, k], the drafter's logits for those tokens.
    tail_logits: [slots, vocabulary], all its logits, with `IMPOSSIBLE_LOGIT` for those tokens. May be overwritten.
    peak: [slots, 1], the highest logit.

    The distance holds the gradient of the tail's logits. The second result is the gradient of the named tokens' logits.
    """
    named_ids = slots.teacher["teacher_ids"].long()
    named = named_logits.float()
    tail = tail_logits.float()
    named_slope = _cap_slope(named, cap)
    tail_slope = _cap_slope(tail, cap)

    # A token's mass is the numerator of its softmax. With the peak subtracted, exp cannot overflow.
    named = named - peak
    tail_masses = tail.sub_(peak).exp_()
    if slots.multiplicity is not None:
        named = (named + slots.multiplicity[named_ids].log()).clamp(min=IMPOSSIBLE_LOGIT)  # a multiplicity may be 0
        tail_masses *= slots.multiplicity
    tail_total = tail_masses.sum(1, keepdim=True).clamp(min=_SMALLEST_TAIL)

    bucket_logits = torch.cat([named, tail_total.log()], 1)  # [slots, k + 1]
    log_normaliser = bucket_logits.logsumexp(1, keepdim=True)
    # The teacher is normalised again, since storing it in float16 leaves its sum a little off 1.
    log_p = slots.teacher["teacher_logprobs"].float().log_softmax(1)
    loss, overlap, grad_buckets = _compare(bucket_logits - log_normaliser, log_p, slots.objective)

    # The tail's tokens share their bucket's gradient in proportion to their masses.
    grad_tail = tail_masses.mul_(grad_buckets[:, -1:] / tail_total)
    all_ids = torch.arange(tail.shape[1], device=tail.device)
    grad_tail = _finish_gradient(grad_tail, all_ids, tail_slope, slots).to(tail_logits.dtype)
    grad_named = _finish_gradient(grad_buckets[:, :-1], named_ids, named_slope, slots).to(tail_logits.dtype)
    return Distance(loss, overlap, log_normaliser + peak, grad_tail), grad_named


def exact_distance(logits: Tensor, slots: Slots, lm_head: LMHead) -> Distance:
    """Compare over the full vocabulary. logits: [slots, vocabulary], which may be overwritten."""
    final_hidden = slots.teacher["final_hidden"]
    hidden_size = final_hidden.shape[1]
    target_head = replace(lm_head, weight=lm_head.weight[:, :hidden_size])  # without columns that the drafter added

    float_logits = logits.float()
    slope = _cap_slope(float_logits, lm_head.cap)
    log_normaliser = float_logits.logsumexp(1, keepdim=True)
    log_q = float_logits.sub_(log_normaliser)
    # The teacher's log-probabilities get no name, so that they are freed as soon as they have been compared.
    loss, overlap, gradient = _compare(log_q, target_head(final_hidden).log_softmax(1), slots.objective)

    all_ids = torch.arange(logits.shape[1], device=logits.device)
    grad_logits = _finish_gradient(gradient, all_ids, slope, slots).to(logits.dtype)
    return Distance(loss, overlap, log_normaliser, grad_logits)


def _compare(log_q: Tensor, log_p: Tensor, objective: Objective) -> tuple[Tensor, Tensor, Tensor]:
    """Return the loss, the overlap and the gradient with respect to the logits. Both arguments are overwritten.

    Of a mixed-in cross-entropy, the gradient has only the term q. `_finish_gradient` adds the label's term, since
    the label need not have a bucket of its own.
    """
    # The overlap is sum(min(p, q)), which is 1 - total variation.
    overlap = log_q.minimum(log_p).exp_().sum(1) if objective.overlap else log_q.new_zeros(len(log_q), 0)
    q = log_q.exp() if objective.ce_share else None  # before log_q is overwritten

    if objective.tv:
        probabilities = log_q.exp_()
        shortfall = log_p.exp_().sub_(probabilities)  # p - q
        loss = shortfall.abs().sum(1) * (objective.tv_scale / 2)
        grad_q = shortfall.sign_().mul_(-objective.tv_scale / 2)
        mean_grad_q = (grad_q * probabilities).sum(1, keepdim=True)
        gradient = probabilities.mul_(grad_q.sub_(mean_grad_q))  # back through the softmax
    else:  # KL divergence
        p = log_p.exp()
        loss = log_p.sub_(log_q).mul_(p).sum(1)
        gradient = log_q.exp_().sub_(p)
    if q is not None:
        gradient.lerp_(q, objective.ce_share)
    return loss, overlap, gradient


def _cap_slope(capped_logits: Tensor, cap: float | None) -> Tensor | None:
    """Some targets limit a logit x to cap * tanh(x / cap). Return the derivative of that, or None without a cap."""
    return 1 - (capped_logits / cap).square() if cap else None


def _finish_gradient(gradient: Tensor, ids: Tensor, cap_slope: Tensor | None, slots: Slots) -> Tensor:
    """Add the label's term of a mixed-in cross-entropy, and go back through the cap. Both are done in place.

    ids: the row of the LM head that each column of `gradient` belongs to.
    """
    if slots.objective.ce_share:
        gradient -= slots.objective.ce_share * (ids == slots.labels[:, None])
    if cap_slope is not None:
        gradient *= cap_slope
    return gradient
