"""DSpark: DFlash with a term in each slot's logits from the token before it, and a confidence head.

With two tables W1 and W2 of `[vocabulary, rank]`, a slot's logits are

    lm_head @ hidden + W2 @ W1[previous]  =  [lm_head | W2] @ [hidden | W1[previous]]

We compute the right side: W2 becomes extra columns of the target's LM head, and W1[previous] extra channels of its
input. So the chunked loss and replay serve unchanged. The price is that the loss takes its LM head to be frozen and
gives it no gradient, so `_W2Gradient` works out W2's.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dflash_shared.target_head import LMHead
from dflash_train.drafter.config import DrafterConfig, Kind
from dflash_train.drafter.model import BlockOutputs, Drafter, Drafting, LossInputs
from dflash_train.loss.losses import SlotLosses

W2 = "markov_head.markov_w2.weight"
_TABLES = ("markov_w1", "markov_w2")


def _to_keys(config: DrafterConfig) -> dict[str, Any]:
    return {
        "block_size": config.drafted,  # for DSpark, engines read this as the number of drafted tokens
        "sample_from_anchor": config.sample_from_anchor,
        "markov_rank": config.rank,
        "markov_head_type": "vanilla",
        "enable_confidence_head": True,
        "confidence_head_with_markov": True,
    }


def _from_keys(keys: dict[str, Any], weights: dict[str, Tensor]) -> dict[str, Any]:
    rank = keys["markov_rank"]
    # Another trainer's confidence head may be absent, or may not see the token before. Zeros fill what it lacks.
    saved = weights.get("confidence_head.proj.weight", torch.zeros(1, 0))
    weights["confidence_head.proj.weight"] = F.pad(saved, (0, keys["hidden_size"] + rank - saved.shape[1]))
    weights.setdefault("confidence_head.proj.bias", torch.zeros(1))

    if "d2t" in weights:  # with a reduced vocabulary, W2 has rows for those tokens alone; the others get zeros
        tokens = weights["d2t"] + torch.arange(len(weights["d2t"]))  # d2t holds each token's id minus its row
        weights[W2] = weights[W2].new_zeros(keys["vocab_size"], rank).index_copy(0, tokens, weights[W2])

    block_size = keys["block_size"]
    counts_drafted_tokens = "speculators_model_type" not in keys  # speculators counts slots, as we do
    if counts_drafted_tokens and not keys["sample_from_anchor"]:
        block_size += 1
    return {"rank": rank, "block_size": block_size}


class DSpark(Drafter):
    """A drafter with a Markov head, and a confidence head that only engines use."""

    kind = Kind(
        title="DSpark",
        architecture="Qwen3DSparkModel",
        engines=("vllm", "sglang", "llama.cpp"),
        method="dspark",
        marker_key="markov_rank",
        to_keys=_to_keys,
        from_keys=_from_keys,
        uses_rank=True,
        sample_from_anchor=True,
        drafts_trees=False,
    )

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__(config)
        # W1 has a row for the token before a slot, and W2 one for the token that the slot drafts.
        self.markov_head: Any = nn.ModuleDict({name: nn.Embedding(config.vocab_size, config.rank) for name in _TABLES})
        self.confidence_head = nn.ModuleDict({"proj": nn.Linear(config.width + config.rank, 1)})

    def initialise(self, generator: torch.Generator, mean: Tensor, std: Tensor) -> None:
        super().initialise(generator, mean, std)
        # W2 is zero, so the term starts with no effect. W1 is not, so W2 has a gradient.
        # The 16 gives a row of W1 a length of about 4, whatever the rank.
        nn.init.normal_(self.markov_head.markov_w1.weight, std=(16 / self.config.rank) ** 0.5, generator=generator)
        nn.init.zeros_(self.markov_head.markov_w2.weight)
        for parameter in self.confidence_head.parameters():
            nn.init.zeros_(parameter)

    def losses(self, inputs: LossInputs) -> SlotLosses:
        head_input = self._head_input(inputs.slots.hidden, inputs.previous)
        w2 = self._w2_rows(inputs.lm_head)
        w2_input = head_input[:, self.config.width :].detach() * inputs.lm_head.scale
        w2_gradient = _W2Gradient(w2, w2_input, inputs.weigh)

        objective = replace(inputs.slots.objective, overlap=True)
        slots = replace(inputs.slots, hidden=head_input, objective=objective)
        result = inputs.head_loss(slots, self.own_lm_head(inputs.lm_head), w2_gradient.add_chunk)
        w2_term = w2_gradient.as_loss_term(result.label_probability)

        # The confidence head learns the overlap with the teacher, which is the chance that a sampled draft is accepted.
        weight, bias = self.confidence_head.parameters()
        confidence = F.linear(head_input, weight.float(), bias.float())[:, 0]
        confidence_loss = F.binary_cross_entropy_with_logits(confidence, result.overlap, reduction="none")
        return replace(result, loss=result.loss + confidence_loss + w2_term)

    def drafting(self, outputs: BlockOutputs, lm_head: LMHead) -> Drafting:
        return Drafting(self._head_input(outputs.hidden, outputs.previous))

    def own_lm_head(self, lm_head: LMHead) -> LMHead:
        """Return `[head | W2]`. Given an LM head that has W2's columns already, it refreshes them in place."""
        hidden_size = self.config.width
        if lm_head.weight.shape[1] == hidden_size:  # this makes a copy, so a run does it once and keeps the result
            lm_head = replace(lm_head, weight=F.pad(lm_head.weight, (0, self.config.rank)))
        lm_head.weight[:, hidden_size:] = self._w2_rows(lm_head).detach()
        return lm_head

    def _head_input(self, hidden: Tensor, previous: Tensor) -> Tensor:
        """Return `[hidden | W1[previous]]`."""
        return torch.cat([hidden, self.markov_head.markov_w1(previous)], -1)

    def _w2_rows(self, lm_head: LMHead) -> Tensor:
        """Return W2 for the tokens that the LM head has rows for, which may be a sample of the vocabulary."""
        table = self.markov_head.markov_w2
        return table.weight if lm_head.tokens is None else table(lm_head.tokens)


class _W2Gradient:
    """Adds up W2's gradient from the loss's chunks of slots, while the gradient of each chunk's logits exists.

    The sum needs each slot's weight, which can depend on the label probabilities of its entire block. A block may
    straddle two chunks, so each chunk waits to be added until the next has been seen.
    """

    def __init__(self, w2: Tensor, w2_input: Tensor, weigh: Callable[[Tensor], Tensor]) -> None:
        """w2: [vocabulary, rank]. w2_input: [slots, rank], what W2 is multiplied by."""
        self._w2 = w2
        self._w2_input = w2_input
        self._weigh = weigh
        self._gradient = torch.zeros_like(w2, dtype=torch.float32)
        self._label_probability = w2_input.new_zeros(0)  # of the slots seen so far
        self._waiting: Tensor | None = None  # the latest chunk's gradient with respect to the logits
        self._waiting_from = 0  # its first slot

    def add_chunk(self, label_probability: Tensor, grad_logits: Tensor) -> None:
        """label_probability: [chunk]. grad_logits: [chunk, vocabulary], the gradient of each slot's unweighted loss."""
        first_slot = len(self._label_probability)
        self._label_probability = torch.cat([self._label_probability, label_probability])
        self._add_waiting()
        slots_left = len(self._w2_input) - first_slot
        self._waiting = grad_logits[:slots_left]  # a compiled loss pads its last chunk
        self._waiting_from = first_slot

    def as_loss_term(self, label_probability: Tensor) -> Tensor:
        """Return a zero to add to every slot's loss, through which autograd hands the finished gradient to W2."""
        self._add_waiting()
        # Its value is 0, and its derivative with respect to W2 is `_gradient`.
        zero = ((self._w2 - self._w2.detach()) * self._gradient).sum()
        # That gradient is weighted already. The trainer will multiply this term by the sum of the slots' weights.
        return zero / self._weigh(label_probability).sum()

    def _add_waiting(self) -> None:
        grad_logits = self._waiting
        if grad_logits is None:
            return
        self._waiting = None
        # After a padded last chunk this is negative, and a negative pad trims the extra entries.
        unseen = len(self._w2_input) - len(self._label_probability)
        weights = self._weigh(F.pad(self._label_probability, (0, unseen)))
        slots = slice(self._waiting_from, self._waiting_from + len(grad_logits))
        weighted_input = self._w2_input[slots] * weights[slots, None]
        self._gradient += grad_logits.T @ weighted_input.to(grad_logits.dtype)
