"""DSpine (arXiv:2609.36173): DFlash in which, after every layer, each slot gets a message from the slot before it.

A message is made from a vector in the *transfer space*, a whitened PCA of the target's LM head. A known token's vector
is its row of a frozen codebook. A masked slot's is read from its hidden state, as a guess at its token.

1. All slots go through the layers at once, and each layer ends with an injection of messages.
2. The LM head then gives each slot its candidates.
3. Slot after slot, the last injection is redone with the token that was really drafted before. That refined state picks
   among the candidates.

So the forward pass stops before the last injection, which the loss and replay make in both ways.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt
from torch import Tensor, nn

from dflash_shared.target_head import LMHead, top_k
from dflash_train.data.blocks import Blocks
from dflash_train.drafter.config import DrafterConfig, Kind
from dflash_train.drafter.finite import finite_output
from dflash_train.drafter.model import BlockOutputs, Drafter, Drafting, LossInputs
from dflash_train.loss.losses import SlotLosses
from dflash_train.runtime.devices import autocast

_ALIGNMENT_WEIGHT = 0.5  # of each layer's cosine distance between a slot's guess and its label's vector
_ROWS_AT_ONCE = 8192  # of the LM head, in float32
_TRAINING_KEYS = ("curriculum_", "embedding_loss_", "distribution_loss_", "transition_min_")  # of speculators


class Sizes(BaseModel):
    """DSpine's own keys in a published config."""

    model_config = ConfigDict(allow_inf_nan=False)

    transfer_dim: PositiveInt
    message_dim: PositiveInt
    transition_top_k: PositiveInt = 16
    transfer_space_eps: PositiveFloat = 1e-6


def sizes_of(config: DrafterConfig) -> Sizes:
    """At a rank of 512 these are the published sizes. Saved runs record only the rank, so they must never change."""
    usual = {"transfer_dim": min(2 * config.rank, config.width), "message_dim": config.rank}
    return Sizes.model_validate(usual | config.extras)


def _from_keys(keys: dict[str, Any], weights: dict[str, Tensor]) -> dict[str, Any]:
    if "transfer_embeddings" in weights:  # speculators' name
        weights["transfer_codebook"] = weights.pop("transfer_embeddings")
    for name in [name for name in keys if name.startswith(_TRAINING_KEYS)]:
        del keys[name]
    sizes = Sizes.model_validate(keys)
    return {"rank": sizes.message_dim, "extras": sizes.model_dump()}


class Injection(nn.Module):
    """Each layer reads and writes with matrices of its own. The message and its gate are shared by all layers."""

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        sizes = sizes_of(config)
        self.eps = sizes.transfer_space_eps
        self.readouts = nn.ModuleList(nn.Linear(config.width, sizes.transfer_dim, bias=False) for _ in config.windows)
        self.writes = nn.ModuleList(nn.Linear(sizes.message_dim, config.width, bias=False) for _ in config.windows)
        self.message = nn.Linear(sizes.transfer_dim, sizes.message_dim, bias=False)
        self.receiver_gate = nn.Linear(sizes.transfer_dim, sizes.message_dim, bias=False)
        self.predecessor_gate = nn.Linear(sizes.transfer_dim, sizes.message_dim, bias=False)
        self.gate_bias = nn.Parameter(torch.empty(sizes.message_dim))

    def forward(self, x: Tensor, known: Tensor, readout: Tensor, write: Tensor) -> tuple[Tensor, Tensor]:
        """Return `x` with its messages added, and each slot's guess `[blocks, slots, transfer size]`.

        x: [blocks, slots, hidden size]. known: [blocks, n, transfer size], the vectors of the first n slots' tokens.
        readout and write: one layer's matrices. They are arguments so that all layers share a compiled graph.
        """
        rms = x.float().square().mean(-1, keepdim=True).clamp(min=torch.finfo().tiny).sqrt()
        guesses = F.linear(x / (rms + self.eps), readout).float()
        guesses = guesses / (guesses.norm(dim=-1, keepdim=True) + self.eps)

        length = math.sqrt(len(readout))  # gives these unit vectors a root mean square of 1
        senders = length * torch.cat([known, guesses[:, known.shape[1] : -1]], 1)
        gate = torch.sigmoid(
            self.receiver_gate(length * guesses[:, 1:]) + self.predecessor_gate(senders) + self.gate_bias
        )
        update = F.pad(F.linear(gate * self.message(senders), write), (0, 0, 1, 0))  # the anchor's slot gets none
        return (x + rms * update).to(x.dtype), guesses


class DSpine(Drafter):
    """Its outputs are `[the last layer's state before its injection | each earlier layer's guess]`."""

    kind = Kind(
        title="DSpine",
        architecture="DSpineDraftModel",
        engines=("vllm",),
        marker_key="transfer_dim",
        # With a `block_size` among these keys, vLLM would refuse fewer speculative tokens.
        to_keys=lambda config: {"dflash_config": sizes_of(config).model_dump()},
        from_keys=_from_keys,
        uses_rank=True,
        large_defaults={"rank": 512},
        is_causal=True,
        drafts_trees=False,
        reads_block_outputs=True,
        networks=("injection",),
    )
    transfer_codebook: Tensor

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__(config)
        self.sizes = sizes_of(config)
        self.injection = Injection(config)
        codebook = torch.empty(config.vocab_size, self.sizes.transfer_dim, dtype=torch.bfloat16)
        self.register_buffer("transfer_codebook", codebook)

    def initialise(self, generator: torch.Generator, mean: Tensor, std: Tensor) -> None:
        super().initialise(generator, mean, std)
        for weight in self.injection.parameters():  # with zero writes, the injections start with no effect
            nn.init.zeros_(weight)
        for linear in (self.injection.message, self.injection.receiver_gate):
            nn.init.normal_(linear.weight, std=(3 * linear.in_features) ** -0.5, generator=generator)

    def initialise_from(self, lm_head: LMHead) -> None:
        """Fill the codebook from the directions of the LM head's rows. The readouts start as its principal axes."""
        chunks = lm_head.weight.split(_ROWS_AT_ONCE)
        mean = torch.stack([F.normalize(chunk.float()).sum(0) for chunk in chunks]).sum(0) / len(lm_head.weight)
        scatter = mean.new_zeros(len(mean), len(mean))
        for chunk in chunks:
            centred = F.normalize(chunk.float()) - mean
            scatter += centred.T @ centred
        variances, axes = (each[..., -self.sizes.transfer_dim :] for each in torch.linalg.eigh(scatter))

        whitening = axes / variances.clamp(min=self.sizes.transfer_space_eps).sqrt()
        for chunk, vectors in zip(chunks, self.transfer_codebook.split(_ROWS_AT_ONCE), strict=True):
            vectors.copy_(F.normalize((F.normalize(chunk.float()) - mean) @ whitening))
        for readout in self.injection.readouts.parameters():
            readout.copy_(axes.T)

    def through_layers(self, x: Tensor, layers: Sequence[Callable[[Tensor], Tensor]], blocks: Blocks) -> Tensor:
        guesses = []
        for number, layer in enumerate(layers[:-1]):
            x, guess = self._inject(number, layer(x), blocks.tokens[:, :1])
            guesses.append(guess.to(x.dtype))
        return torch.cat([layers[-1](x), *guesses], -1)

    def losses(self, inputs: LossInputs) -> SlotLosses:
        assert inputs.block_outputs is not None
        first, refined, guesses = (each.flatten(0, 1)[inputs.places] for each in self._finish(inputs.block_outputs))
        of_first = inputs.head_loss(replace(inputs.slots, hidden=first), inputs.lm_head)
        of_refined = inputs.head_loss(replace(inputs.slots, hidden=refined), inputs.lm_head)
        wanted = self.transfer_codebook[inputs.lm_head.tokens_at(inputs.slots.labels)]
        misalignment = (1 - (guesses * wanted[:, None]).sum(2)).sum(1)
        return replace(of_refined, loss=of_first.loss + of_refined.loss + _ALIGNMENT_WEIGHT * misalignment)

    def drafting(self, outputs: BlockOutputs, lm_head: LMHead) -> Drafting:
        first, refined, _ = self._finish(outputs)

        def choose(logits: Tensor, blocks: Tensor, slot: int) -> Tensor:
            _, candidates = top_k(logits, self.sizes.transition_top_k)
            best = finite_output(lm_head.at(refined[blocks, slot], candidates)).argmax(1, keepdim=True)
            return candidates.gather(1, best)[:, 0]

        return Drafting(first, choose, candidates=self.sizes.transition_top_k)

    def _finish(self, outputs: BlockOutputs) -> tuple[Tensor, Tensor, Tensor]:
        """Return the LM head's inputs of steps 2 and 3, and the guesses `[blocks, slots, layers, transfer size]`."""
        x, earlier = outputs.hidden.tensor_split([self.config.width], -1)
        x, tokens = x.contiguous(), outputs.blocks.tokens
        with autocast(x.device, outputs.embedding.weight.dtype):
            first, guess = self._inject(-1, x, tokens[:, :1])
            refined, _ = self._inject(-1, x, tokens[:, :-1])
            guesses = torch.cat([earlier, guess], -1).unflatten(-1, (len(self.layers), -1))
            return self.output(first), self.output(refined), guesses

    def _inject(self, layer: int, x: Tensor, known_tokens: Tensor) -> tuple[Tensor, Tensor]:
        known = self.transfer_codebook[known_tokens].float()
        return self.injection(x, known, self.injection.readouts[layer].weight, self.injection.writes[layer].weight)
