"""DFlash2: DFlash with convolutions in its layers, and a selector.

The selector picks among a slot's likeliest tokens, its candidates, by how well each follows the token before.
"""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dflash_shared.target_head import LMHead, top_k
from dflash_train.drafter.config import DrafterConfig, Kind
from dflash_train.drafter.finite import finite_output
from dflash_train.drafter.layers import ConvolvedLayer
from dflash_train.drafter.model import BlockOutputs, Drafter, Drafting, LossInputs
from dflash_train.loss.losses import SlotLosses

_SIZES = ("conv_kernel_size", "conv_group_size", "selector_top_k")  # our config and the published one name them alike


def _to_keys(config: DrafterConfig) -> dict[str, Any]:
    return {"dflash_config": {name: getattr(config, name) for name in _SIZES} | {"selector_rank": config.rank}}


def _from_keys(keys: dict[str, Any], weights: dict[str, Tensor]) -> dict[str, Any]:
    for name in list(weights):
        if name.endswith("_codebook.weight"):  # as PyPI `dflash` saves them
            weights[name.removesuffix(".weight")] = weights.pop(name)
    sizes = {name: keys[name] for name in _SIZES}
    return sizes | {"rank": keys["selector_rank"]}


class Selector(nn.Module):
    """Scores a candidate by a low-rank product of three things: it, the token before it, and the slot's output."""

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        self.predecessor_codebook = nn.Parameter(torch.empty(config.vocab_size, config.rank))
        self.successor_codebook = nn.Parameter(torch.empty(config.vocab_size, config.rank))
        self.hidden_projection = nn.Linear(config.width, config.rank, bias=False)

    def forward(self, hidden: Tensor, previous: Tensor, candidates: Tensor) -> Tensor:
        """hidden: [slots, hidden size]. previous: [slots]. candidates: [slots, k]. Returns a term for their logits."""
        projected = F.linear(hidden, self.hidden_projection.weight.float())
        expected = F.embedding(previous, self.predecessor_codebook) * projected
        successors = F.embedding(candidates, self.successor_codebook).float()
        return torch.einsum("nr,nkr->nk", expected, successors)


class DFlash2(Drafter):
    """A drafter with convolved layers, whose selector is trained by a cross-entropy over each slot's candidates."""

    kind = Kind(
        title="DFlash2",
        architecture="DFlash2DraftModel",
        engines=("vllm", "sglang", "llama.cpp", "tensorrt-llm", "dflash"),
        marker_key="selector_rank",
        to_keys=_to_keys,
        from_keys=_from_keys,
        uses_rank=True,
        sample_from_anchor=False,
        drafts_trees=False,
    )

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__(config, ConvolvedLayer)
        self.candidate_selector = Selector(config)

    @torch.no_grad()
    def initialise(self, generator: torch.Generator, mean: Tensor, std: Tensor) -> None:
        super().initialise(generator, mean, std)
        # One factor of the selector is zero, so it starts with no effect. The others are not, so it has a gradient.
        selector = self.candidate_selector
        # The 16 gives a row of this table a length of about 4, whatever the rank.
        selector.predecessor_codebook.normal_(std=(16 / self.config.rank) ** 0.5, generator=generator)
        selector.hidden_projection.weight.normal_(std=self.config.width**-0.5, generator=generator)
        selector.successor_codebook.zero_()

    def losses(self, inputs: LossInputs) -> SlotLosses:
        slots = inputs.slots
        lm_head = inputs.lm_head
        objective = replace(slots.objective, candidates=min(self.config.selector_top_k, len(lm_head.weight)))
        base = inputs.head_loss(replace(slots, objective=objective), lm_head)

        # A label that is no candidate takes the place of the least likely, so that every slot teaches the selector.
        label_is_candidate = (base.candidates == slots.labels[:, None]).any(1)
        candidates = base.candidates.clone()  # [slots, k], as rows of the LM head
        candidates[:, -1] = torch.where(label_is_candidate, candidates[:, -1], slots.labels)

        logits = lm_head.at(slots.hidden, candidates)
        scores = logits + self.candidate_selector(slots.hidden, inputs.previous, lm_head.tokens_at(candidates))
        label_place = (candidates == slots.labels[:, None]).int().argmax(1)
        selector_loss = F.cross_entropy(scores, label_place, reduction="none")
        if inputs.settings.strict_selector:  # it then learns only from sets of candidates that it can meet when served
            selector_loss = selector_loss * label_is_candidate
        correct = label_is_candidate & (scores.argmax(1) == label_place)
        return replace(base, loss=base.loss + selector_loss, correct=correct)

    def drafting(self, outputs: BlockOutputs, lm_head: LMHead) -> Drafting:
        previous = outputs.previous

        def choose(logits: Tensor, blocks: Tensor, slot: int) -> Tensor:
            top_logits, candidates = top_k(logits, self.config.selector_top_k)
            selector_scores = self.candidate_selector(outputs.hidden[blocks, slot], previous[blocks, slot], candidates)
            best = finite_output(top_logits + selector_scores).argmax(1, keepdim=True)
            return candidates.gather(1, best)[:, 0]

        return Drafting(outputs.hidden, choose, candidates=self.config.selector_top_k)
