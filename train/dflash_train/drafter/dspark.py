"""DSpark: a slot's logits get a low-rank term from the token before it, and a second head predicts acceptance.

The term is W2 W1[previous]. Here W2 becomes extra columns of the frozen head, and W1[previous] extra
channels of its input, so that the chunked loss and replay serve unchanged.
"""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dflash_shared.target_head import Head
from dflash_train.drafter.config import DrafterConfig
from dflash_train.drafter.model import Drafter, Weigh
from dflash_train.loss.losses import HeadLoss, SlotLosses, Slots


class MarkovHead(nn.Module):
    def __init__(self, vocab_size: int, rank: int) -> None:
        super().__init__()
        self.markov_w1 = nn.Embedding(vocab_size, rank)
        self.markov_w2 = nn.Embedding(vocab_size, rank)


class DSpark(Drafter):
    title, architecture, method = "DSpark", "Qwen3DSparkModel", "dspark"
    rank_key, drafts_from_anchor = "markov_rank", True

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__(config)
        self.markov_head = MarkovHead(config.vocab_size, config.rank)
        self.confidence_head = nn.ModuleDict({"proj": nn.Linear(config.width + config.rank, 1)})

    def initialise(self, generator: torch.Generator, mean: Tensor, std: Tensor) -> None:
        """It starts as its backbone alone."""
        super().initialise(generator, mean, std)
        nn.init.normal_(self.markov_head.markov_w1.weight, std=(16 / self.config.rank) ** 0.5, generator=generator)
        for each in (self.markov_head.markov_w2.weight, *self.confidence_head.parameters()):
            nn.init.zeros_(each)

    def own_head(self, head: Head) -> Head:
        width = self.config.width
        if head.weight.shape[1] == width:  # a copy of the whole head, which a run makes only once
            head = replace(head, weight=F.pad(head.weight, (0, self.config.rank)))
        head.weight[:, width:] = self._columns(head).detach()
        return head

    def head_input(self, hidden: Tensor, previous: Tensor) -> Tensor:
        return torch.cat([hidden, self.markov_head.markov_w1(previous)], 1)

    def losses(self, slots: Slots, previous: Tensor, head: Head, through: HeadLoss, weigh: Weigh) -> SlotLosses:
        inputs, columns = self.head_input(slots.hidden, previous), self._columns(head)
        gradient = _ColumnGradient(inputs[:, self.config.width :].detach() * head.scale, columns, weigh)
        wide = replace(slots, hidden=inputs, objective=replace(slots.objective, overlap=True))
        found = through(wide, self.own_head(head), gradient.watch)
        # Zero, and in the weighted sum of the slots its derivative is the columns' gradient.
        carrier = ((columns - columns.detach()) * gradient.total()).sum() / weigh(found.label_probability).sum()
        weight, bias = (each.float() for each in self.confidence_head.parameters())
        confidence = F.linear(inputs, weight, bias)[:, 0]
        doubt = F.binary_cross_entropy_with_logits(confidence, found.overlap, reduction="none")
        return replace(found, loss=found.loss + doubt + carrier)

    def _columns(self, head: Head) -> Tensor:
        table = self.markov_head.markov_w2
        return table.weight if head.tokens is None else table(head.tokens)

    @staticmethod
    def to_keys(config: DrafterConfig) -> dict[str, Any]:
        return {
            "block_size": config.drafted,
            "sample_from_anchor": config.sample_from_anchor,
            "markov_rank": config.rank,
            "markov_head_type": "vanilla",
            "enable_confidence_head": True,
            "confidence_head_with_markov": True,
        }

    @staticmethod
    def from_keys(keys: dict[str, Any], weights: dict[str, Tensor]) -> dict[str, Any]:
        # A confidence head may be absent, or may not see the token before.
        inputs, name = keys["hidden_size"] + keys["markov_rank"], "confidence_head.proj"
        known = weights.get(f"{name}.weight", torch.zeros(1, 0))
        weights[f"{name}.weight"] = F.pad(known, (0, inputs - known.shape[1]))
        weights.setdefault(f"{name}.bias", torch.zeros(1))
        if "d2t" in weights:  # a reduced vocabulary, whose tokens alone have a row
            own, table = weights["d2t"] + torch.arange(len(weights["d2t"])), "markov_head.markov_w2.weight"
            weights[table] = (
                weights[table].new_zeros(keys["vocab_size"], keys["markov_rank"]).index_copy(0, own, weights[table])
            )
        from_anchor = keys.get("sample_from_anchor", True)
        slots = keys["block_size"] + (not from_anchor and "speculators_model_type" not in keys)
        return {"rank": keys["markov_rank"], "sample_from_anchor": from_anchor, "block_size": slots}


class _ColumnGradient:
    """A slot's weight can depend on the rest of its block. So a chunk waits until the next has been seen."""

    def __init__(self, inputs: Tensor, columns: Tensor, weigh: Weigh) -> None:
        self._inputs, self._weigh = inputs, weigh
        self._sum = torch.zeros_like(columns, dtype=torch.float32)
        self._probabilities = inputs.new_zeros(0)
        self._waiting: tuple[int, Tensor] | None = None

    def watch(self, label_probability: Tensor, by_logits: Tensor) -> None:
        first = len(self._probabilities)
        self._probabilities = torch.cat([self._probabilities, label_probability])
        self.total()
        self._waiting = first, by_logits[: len(self._inputs) - first]

    def total(self) -> Tensor:
        if self._waiting:
            (first, by_logits), self._waiting = self._waiting, None
            weights = self._weigh(F.pad(self._probabilities, (0, len(self._inputs) - len(self._probabilities))))
            rows = slice(first, first + len(by_logits))
            self._sum += by_logits.T @ (self._inputs[rows] * weights[rows, None]).to(by_logits.dtype)
        return self._sum
