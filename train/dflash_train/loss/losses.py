"""Each slot's loss through the target's frozen LM head, without ever holding all the logits, and its weight.

The logits of 8,192 slots over a vocabulary of 248,320 tokens are 4 GB in bfloat16. So the slots go through the LM head
a chunk at a time.

Chunks alone would save nothing, because autograd would keep each one's logits for the backward pass. So the gradient
is computed in the forward pass, by the formulas in `distances.py`, while the chunk's logits exist. It goes straight
back through the LM head, and only the result is kept, which is [slots, hidden size]. That makes two matmuls with the
LM head; computing the logits again in the backward pass would make three.

A slot's loss depends on no other slot's state, so the backward pass has only to multiply each kept gradient by its
slot's weight. The weights can therefore be chosen afterwards, from the drafter's own probabilities.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from dflash_shared.target_head import LMHead, top_k
from dflash_train.data.vocabulary import IMPOSSIBLE_LOGIT
from dflash_train.loss.distances import Slots, exact_distance, top_k_distance
from dflash_train.settings import ResolvedSettings

# A function that is shown each chunk's label probabilities [slots] and its logits' gradient [slots, vocabulary].
# A drafter that trains columns of the LM head needs these, and autograd never sees them.
Watcher = Callable[[Tensor, Tensor], None]


@dataclass(frozen=True)
class SlotLosses:
    """The results, with one entry for each slot. Only `loss` carries a gradient."""

    loss: Tensor  # not yet weighted
    label_probability: Tensor  # the drafter's
    correct: Tensor  # whether the label has the highest logit
    overlap: Tensor  # if the objective asks: 1 - total variation, the chance that a sampled draft is accepted
    candidates: Tensor  # the likeliest rows of the LM head, as many as the objective asks for
    log_normaliser: Tensor  # the log of the softmax's denominator; from a sample of the LM head, its estimate


class HeadLoss:
    """Turns `Slots` into `SlotLosses`.

    compiled_for: the most slots that a packed sequence can have. If it is given, the kernels are compiled, and all
    chunks have one size so that none is compiled twice.
    """

    def __init__(self, compiled_for: int | None = None) -> None:
        def compiled(kernel: Any) -> Any:
            return torch.compile(kernel, dynamic=False, fullgraph=True) if compiled_for else kernel

        self._most_slots = compiled_for
        self._predict = compiled(_predict)
        self._top_k_distance = compiled(top_k_distance)
        self._exact_distance = compiled(exact_distance)

    def __call__(self, slots: Slots, lm_head: LMHead, watch: Watcher | None = None) -> SlotLosses:
        slot_count, device = len(slots.labels), slots.labels.device
        if self._most_slots:
            # `chunk_tokens` allows for float32 logits. Compiled kernels keep none, so the same bytes hold more slots.
            largest_chunk = lm_head.chunk_tokens * torch.float32.itemsize // lm_head.weight.itemsize
            most_chunks = math.ceil(self._most_slots / largest_chunk)
            chunk_size = math.ceil(self._most_slots / most_chunks)
            padded = torch.arange(math.ceil(slot_count / chunk_size) * chunk_size, device=device)
            chunks = padded.clamp(max=slot_count - 1).split(chunk_size)  # copies of the last slot fill the last chunk
        else:
            chunk_count = max(1, math.ceil(slot_count / lm_head.chunk_tokens))
            chunks = torch.arange(slot_count, device=device).tensor_split(chunk_count)

        results = []
        with torch.no_grad():
            for indices in chunks:
                teacher = {name: array[indices] for name, array in slots.teacher.items()}
                chunk = replace(slots, hidden=slots.hidden[indices], labels=slots.labels[indices], teacher=teacher)
                results.append(self._chunk_result(chunk, lm_head, watch))
        # The slice drops any copies that filled the last chunk.
        grad_hidden, loss, *others = (torch.cat(pieces)[:slot_count] for pieces in zip(*results, strict=True))
        return SlotLosses(_AttachGradient.apply(slots.hidden, loss, grad_hidden, lm_head.scale), *others)

    def _chunk_result(self, chunk: Slots, lm_head: LMHead, watch: Watcher | None) -> tuple[Tensor, ...]:
        """Return the gradient that is kept for the backward pass, and then the fields of `SlotLosses`."""
        if not chunk.teacher:
            # Cross-entropy is the KL divergence from a top-1 teacher that is certain of the label, so it needs no
            # kernel. Of its two logits, the label's is 0 and the tail's impossible. arange avoids a copy from the host.
            logprobs = torch.arange(2, device=chunk.labels.device) * IMPOSSIBLE_LOGIT
            teacher = {"teacher_ids": chunk.labels[:, None], "teacher_logprobs": logprobs.expand(len(chunk.labels), 2)}
            chunk = replace(chunk, teacher=teacher, objective=replace(chunk.objective, ce_share=0.0))
        logits, peak, correct, candidates = self._predict(chunk, lm_head)
        label_logit = logits.gather(1, chunk.labels[:, None])  # first, since the logits get overwritten

        if "final_hidden" in chunk.teacher:
            distance = self._exact_distance(logits, chunk, lm_head)
        else:
            # The scatters stay outside the compiled kernel. Inside it, each would force a float32 copy of the logits.
            named_ids = chunk.teacher["teacher_ids"].long()
            named_logits = logits.gather(1, named_ids)
            tail_logits = logits.scatter_(1, named_ids, IMPOSSIBLE_LOGIT)
            distance, grad_named = self._top_k_distance(named_logits, tail_logits, peak, chunk, lm_head.cap)
            distance.grad_logits.scatter_(1, named_ids, grad_named)

        label_logprob = (label_logit - distance.log_normaliser)[:, 0]
        loss = distance.loss.lerp(-label_logprob, chunk.objective.ce_share)  # mixes in the cross-entropy
        label_probability = label_logprob.exp()
        if watch:
            watch(label_probability, distance.grad_logits)
        grad_hidden = distance.grad_logits @ lm_head.weight  # still to be multiplied by the LM head's scale
        log_normaliser = distance.log_normaliser[:, 0]
        return grad_hidden, loss, label_probability, correct, distance.overlap, candidates, log_normaliser


class _AttachGradient(torch.autograd.Function):
    """Returns the losses unchanged. Their derivative with respect to `hidden` is given as `scale * grad_hidden`."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, loss: Tensor, grad_hidden: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(grad_hidden)
        ctx.scale = scale
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        """grad_loss: [slots]. For a weighted sum of the losses, these are the weights."""
        (grad_hidden,) = ctx.saved_tensors
        return grad_hidden * (ctx.scale * grad_loss[:, None]), None, None, None


def _predict(slots: Slots, lm_head: LMHead) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the logits `[slots, vocabulary]`, the highest `[slots, 1]`, and `correct` and `candidates`."""
    labels = slots.labels[:, None]
    logits = lm_head.rounded_logits(slots.hidden)
    if logits.dtype == torch.float32:
        # These hardly ever tie, so the maximum's value is enough, and a CPU finds that faster than its index.
        peak = logits.amax(1, keepdim=True)
        correct = logits.gather(1, labels) == peak
    else:
        best = logits.argmax(1, keepdim=True)
        peak = logits.gather(1, best)
        correct = best == labels

    candidates = top_k(logits, slots.objective.candidates)[1] if slots.objective.candidates else labels[:, :0]
    return logits, peak.float(), correct[:, 0], candidates


def slot_weights(labelled: Tensor, label_probability: Tensor, settings: ResolvedSettings) -> Tensor:
    """Weigh the slots by `--weighting`. A block is accepted only up to its first wrong token, so early ones count more.

    All tensors are `[blocks, 1 + drafted]`. label_probability: the drafter's. A slot without a label weighs nothing.
    """
    if settings.weighting == "decay":  # slot k has the fixed weight exp(-(k - 1) / gamma)
        distance_from_first = (torch.arange(labelled.shape[1], device=labelled.device) - 1).clamp(min=0)
        return torch.exp(-distance_from_first / settings.gamma) * labelled
    if settings.weighting == "tree":
        pass_probability = tree_pass_probability(labelled, label_probability, settings.tree_budget)
        return streak_weights(labelled, pass_probability, settings.streak_alpha)
    return streak_weights(labelled, label_probability, settings.streak_alpha)


def streak_weights(labelled: Tensor, pass_probability: Tensor, alpha: float) -> Tensor:
    """Weigh each slot by the part of the expected acceptance length that depends on it, as D-PACE does.

    A slot is accepted if it and all slots before it pass. The expected length is the sum of those chances, and a
    slot is a factor in its own term and in every later one.
    """
    # Smoothing towards 1 keeps the late slots learning while the early ones are still mostly wrong.
    smoothed = torch.where(labelled, (1 - alpha) * pass_probability + alpha, 1.0)
    accept_probability = smoothed.cumprod(1) * labelled
    sum_from_here_on = accept_probability.flip(1).cumsum(1).flip(1)
    return sum_from_here_on * labelled


def tree_pass_probability(labelled: Tensor, label_probability: Tensor, budget: int) -> Tensor:
    """Return the chance that a draft tree holds a slot's label, given that it holds the labels before.

    The tree is modelled as `budget` draws from the drafter. It then holds a prefix of probability P with the chance
    1 - (1 - P)^budget.
    """
    log_prefix = torch.where(labelled, label_probability.clamp(min=1e-30).log(), 0.0).cumsum(1)

    # P can be too small for a float. So the chance is written as P times a gain over one draw, and P stays a log.
    prefix = log_prefix.exp().clamp(1e-20, 1)  # below that, the gain is `budget` to the last bit
    gain = -torch.expm1(budget * torch.log1p(-prefix)) / prefix
    log_held = log_prefix + gain.log()

    # A conditional chance is the ratio of a prefix's chance to that of the prefix one shorter.
    return log_held.diff(prepend=torch.zeros_like(log_held[:, :1])).exp()
