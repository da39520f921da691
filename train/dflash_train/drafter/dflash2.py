"""DFlash2: short causal convolutions along the block, and a selector that picks among a slot's likeliest tokens
by how well each follows the token before."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dflash_shared.target_head import Head, top_k
from dflash_train.drafter.config import DrafterConfig
from dflash_train.drafter.model import Drafter, Layer, Rotation, Weigh
from dflash_train.loss.losses import HeadLoss, SlotLosses, Slots

_SIZES = ("conv_kernel_size", "conv_group_size", "selector_top_k")
_BEFORE, _AFTER = 0, 1


class Convolutions(nn.Module):
    """One before a sublayer and one after it. The sublayer's input adjusts both kernels, by groups of channels."""

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        taps, groups = config.conv_kernel_size, config.width // config.conv_group_size
        self.base_kernel = nn.Parameter(torch.empty(2, taps, config.width))
        self.kernel_projection = nn.Linear(config.width, 2 * taps * groups, bias=False)

    def forward(self, side: int, x: Tensor, steer: Tensor) -> Tensor:
        """x, steer: [blocks, slots, width]."""
        base, slots = self.base_kernel[side].float(), x.shape[1]
        change = F.linear(steer, self.kernel_projection.weight.chunk(2)[side]).unflatten(2, (len(base), -1, 1))
        groups = (change.shape[3], -1)
        result = x.new_zeros(())
        for tap in range(len(base)):
            earlier = F.pad(x, (0, 0, tap, 0))[:, :slots].unflatten(2, groups)
            result = result + earlier * (base[tap].view(groups) + change[:, :, tap])
        return result.flatten(2).to(x.dtype)


class ConvolvedLayer(Layer):
    def __init__(self, config: DrafterConfig) -> None:
        super().__init__(config)
        self.attention_conv, self.mlp_conv = Convolutions(config), Convolutions(config)
        self.looks_back = config.conv_kernel_size - 1

    def project(self, x: Tensor, context: Tensor, rotations: tuple[Rotation, Rotation]) -> tuple[Tensor, ...]:
        normed = self.input_layernorm(x)
        return self.self_attn.project(self.attention_conv(_BEFORE, normed, normed), context, rotations)

    def finish(self, x: Tensor, attended: Tensor) -> Tensor:
        x = x + self.attention_conv(_AFTER, self.self_attn.o_proj(attended), self.input_layernorm(x))
        normed = self.post_attention_layernorm(x)
        return x + self.mlp_conv(_AFTER, self.mlp(self.mlp_conv(_BEFORE, normed, normed)), normed)


class Selector(nn.Module):
    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        self.predecessor_codebook = nn.Parameter(torch.empty(config.vocab_size, config.rank))
        self.successor_codebook = nn.Parameter(torch.empty(config.vocab_size, config.rank))
        self.hidden_projection = nn.Linear(config.width, config.rank, bias=False)

    def forward(self, hidden: Tensor, previous: Tensor, candidates: Tensor) -> Tensor:
        """candidates: [slots, k]. What is added to their logits."""
        projected = F.linear(hidden, self.hidden_projection.weight.float())
        expected = F.embedding(previous, self.predecessor_codebook) * projected
        return torch.einsum("nr,nkr->nk", expected, F.embedding(candidates, self.successor_codebook).float())


class DFlash2(Drafter):
    title, architecture, rank_key = "DFlash2", "DFlash2DraftModel", "selector_rank"
    layer_class = ConvolvedLayer

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__(config)
        self.candidate_selector = Selector(config)

    @torch.no_grad()
    def initialise(self, generator: torch.Generator, mean: Tensor, std: Tensor) -> None:
        """It starts as its backbone alone."""
        super().initialise(generator, mean, std)
        for each in self.modules():
            if isinstance(each, Convolutions):
                each.kernel_projection.weight.zero_()
                each.base_kernel.zero_()[:, 0] = 1
        selector = self.candidate_selector
        selector.predecessor_codebook.normal_(std=(16 / self.config.rank) ** 0.5, generator=generator)
        selector.hidden_projection.weight.normal_(std=self.config.width**-0.5, generator=generator)
        selector.successor_codebook.zero_()

    @property
    def candidates(self) -> int:
        return self.config.selector_top_k

    def choose(self, logits: Tensor, hidden: Tensor, previous: Tensor) -> Tensor:
        likeliest, tokens = top_k(logits, self.candidates)
        scores = likeliest + self.candidate_selector(hidden, previous, tokens)
        return tokens.gather(1, scores.argmax(1, keepdim=True))[:, 0]

    def losses(self, slots: Slots, previous: Tensor, head: Head, through: HeadLoss, weigh: Weigh) -> SlotLosses:
        found = through(
            replace(slots, objective=replace(slots.objective, candidates=min(self.candidates, len(head.weight)))),
            head,
            None,
        )
        # A label that is no candidate takes the place of the least likely, so that every slot teaches the selector.
        offered, rows = (found.candidates == slots.labels[:, None]).any(1), found.candidates.clone()
        rows[:, -1] = torch.where(offered, rows[:, -1], slots.labels)
        scores = head.at(slots.hidden, rows) + self.candidate_selector(slots.hidden, previous, head.tokens_at(rows))
        right = (rows == slots.labels[:, None]).int().argmax(1)
        loss = found.loss + F.cross_entropy(scores, right, reduction="none")
        return replace(found, loss=loss, correct=offered & (scores.argmax(1) == right))

    @staticmethod
    def why_shape_is_invalid(config: DrafterConfig) -> str | None:
        size = config.conv_group_size
        return f"needs a width that is a multiple of {size}, not {config.width}" if config.width % size else None

    @staticmethod
    def to_keys(config: DrafterConfig) -> dict[str, Any]:
        return {"dflash_config": config.model_dump(include=set(_SIZES)) | {"selector_rank": config.rank}}

    @staticmethod
    def from_keys(keys: dict[str, Any], weights: dict[str, Tensor]) -> dict[str, Any]:
        for name in [each for each in weights if each.endswith("_codebook.weight")]:  # as PyPI `dflash` saves them
            weights[name.removesuffix(".weight")] = weights.pop(name)
        return {name: keys[name] for name in _SIZES} | {"rank": keys["selector_rank"]}
