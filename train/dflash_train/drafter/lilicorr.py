"""LiLiCorr: DFlash with a reranker, which picks one path through the likeliest tokens of all slots.

Each slot's likeliest tokens are its candidates, and a block's candidates together are its lattice. A small transformer
reads the lattice once, and gives each candidate an outgoing and an incoming vector. A candidate's score after one
of the slot before is the cosine of their two vectors. Drafting takes the best-scored candidate, slot after slot.

The drafter's own logits only choose the candidates and describe them. They are not added to the scores.
"""

import math
import re
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt
from torch import Tensor, nn

from dflash_shared.errors import DFlashError
from dflash_shared.target_head import LMHead, top_k
from dflash_train.data.vocabulary import IMPOSSIBLE_LOGIT
from dflash_train.drafter.config import DrafterConfig, Kind
from dflash_train.drafter.layers import ConvolvedLayer, Layer, Norm
from dflash_train.drafter.model import BlockOutputs, Drafter, Drafting, Lattice, LossInputs
from dflash_train.loss.distances import Slots
from dflash_train.loss.losses import SlotLosses
from dflash_train.runtime.devices import autocast

_RERANKER_WEIGHT = 0.25  # of its cross-entropy and of its penalty, beside the drafter's own loss; as published
_FEATURES = 5  # numbers that describe a candidate's standing in its slot
_USUAL_EMBEDDING_SIZE = 0.1  # the root mean square of a target's embedding table, roughly
_CONVOLUTION_SIZES = ("conv_kernel_size", "conv_group_size")
# Model-Optimizer numbers the parts that engines name.
_ENGINE_NAMES = {
    r"^lilicorr\.feature_mlp\.0\.": "lilicorr.feature_norm.",
    r"^lilicorr\.feature_mlp\.1\.": "lilicorr.feature_mlp.up_proj.",
    r"^lilicorr\.feature_mlp\.3\.": "lilicorr.feature_mlp.down_proj.",
    r"^(lilicorr\.layers\.\d+\.mlp)\.0\.": r"\1.up_proj.",
    r"^(lilicorr\.layers\.\d+\.mlp)\.2\.": r"\1.down_proj.",
}


class Sizes(BaseModel):
    """The reranker's shape. A published config has these names after `lilicorr_`."""

    model_config = ConfigDict(alias_generator="lilicorr_{}".format, validate_by_name=True, allow_inf_nan=False)

    hidden_size: PositiveInt
    num_heads: PositiveInt
    factor_dim: PositiveInt  # the size of the outgoing and incoming vectors
    candidate_topk: PositiveInt
    num_layers: PositiveInt
    mlp_ratio: PositiveFloat
    logit_scale: PositiveFloat  # turns a cosine into a score
    vector_eps: PositiveFloat


def _usual_sizes(rank: int) -> dict[str, Any]:
    """At a rank of 1,024 these are the published sizes. Saved runs record only the rank, so they must never change."""
    most_heads = min(8, math.ceil(rank / 32))
    return {
        "hidden_size": rank,
        "num_heads": math.gcd(rank, most_heads),
        "factor_dim": rank,
        "candidate_topk": 8,
        "num_layers": 2,
        "mlp_ratio": 2.0,
        "logit_scale": 8.0,
        "vector_eps": 1e-4,
    }


def sizes_of(config: DrafterConfig) -> Sizes:
    return Sizes(**_usual_sizes(config.rank) | config.extras)


def _to_keys(config: DrafterConfig) -> dict[str, Any]:
    keys = {"projector_type": "lilicorr", "lilicorr_enabled": True} | sizes_of(config).model_dump(by_alias=True)
    if config.convolutions:
        keys |= {name: getattr(config, name) for name in _CONVOLUTION_SIZES}
    return {"dflash_config": keys}


def _from_keys(keys: dict[str, Any], weights: dict[str, Tensor]) -> dict[str, Any]:
    for name in list(weights):
        for pattern, replacement in _ENGINE_NAMES.items():
            if re.match(pattern, name):
                weights[re.sub(pattern, replacement, name)] = weights.pop(name)

    given = {name: value for name, value in keys.items() if name.startswith("lilicorr_")}
    given["lilicorr_hidden_size"] = keys["lilicorr_hidden_size"] or keys["hidden_size"]  # 0 is the drafter's own
    sizes = Sizes.model_validate(given)
    if sizes.hidden_size % sizes.num_heads:
        raise DFlashError("the drafter has no valid lilicorr_num_heads for its hidden size; restore its config")
    usual = _usual_sizes(sizes.hidden_size)
    unusual = {name: size for name, size in sizes.model_dump().items() if size != usual[name]}
    fields: dict[str, Any] = {"rank": sizes.hidden_size, "extras": unusual}
    if keys.get("conv_kernel_size"):
        fields |= {"convolutions": True} | {name: keys[name] for name in _CONVOLUTION_SIZES}
    return fields


class PlainMLP(nn.Module):
    """A feed-forward network with biases and no gate."""

    def __init__(self, inputs: int, inner: int, outputs: int) -> None:
        super().__init__()
        self.up_proj = nn.Linear(inputs, inner)
        self.down_proj = nn.Linear(inner, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.up_proj(x)))


class LatticeAttention(nn.Module):
    """Every candidate of a block attends to every other, in earlier and later slots alike."""

    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.in_proj_weight = nn.Parameter(torch.empty(3 * hidden_size, hidden_size))
        self.in_proj_bias = nn.Parameter(torch.empty(3 * hidden_size))
        self.out_proj = nn.Linear(hidden_size, hidden_size)

    def forward(self, x: Tensor, bias: Tensor) -> Tensor:
        """x: [blocks, candidates, hidden size]. bias: [heads, candidates, candidates]."""
        # The keys' bias cancels in the softmax. Left in, its gradient would be rounding errors, which AdamW magnifies.
        query_bias, key_bias, value_bias = self.in_proj_bias.chunk(3)
        in_proj_bias = torch.cat([query_bias, torch.zeros_like(key_bias), value_bias])
        projected = F.linear(x, self.in_proj_weight, in_proj_bias).unflatten(2, (3, len(bias), -1))
        query, key, value = projected.permute(2, 0, 3, 1, 4)  # each [blocks, heads, candidates, head size]
        # Plain matmuls, since a lattice is short and the bias needs a gradient, which the fastest kernels lack.
        scores = (query * query.shape[-1] ** -0.5) @ key.mT + bias
        attended = scores.softmax(-1) @ value
        return self.out_proj(attended.transpose(1, 2).flatten(2))


class LatticeLayer(nn.Module):
    """Attention and then an MLP, each with a norm before it and a residual connection around it."""

    def __init__(self, sizes: Sizes, norm_eps: float) -> None:
        super().__init__()
        self.attn_norm = Norm(sizes.hidden_size, norm_eps)
        self.attn = LatticeAttention(sizes.hidden_size)
        self.mlp_norm = Norm(sizes.hidden_size, norm_eps)
        self.mlp = PlainMLP(sizes.hidden_size, int(sizes.mlp_ratio * sizes.hidden_size), sizes.hidden_size)

    def forward(self, x: Tensor, bias: Tensor) -> Tensor:
        x = x + self.attn(self.attn_norm(x), bias)
        return x + self.mlp(self.mlp_norm(x))


class Reranker(nn.Module):
    """Scores every step from a candidate to one in the next slot. Its weights have the names that engines load."""

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        self.sizes = sizes = sizes_of(config)
        inner = sizes.hidden_size
        self.token_proj = nn.Identity() if inner == config.width else nn.Linear(config.width, inner)
        self.pass_hidden_proj = nn.Linear(config.width, inner)
        self.feature_norm = nn.LayerNorm(_FEATURES)
        self.feature_mlp = PlainMLP(_FEATURES, inner, inner)
        self.slot_embedding = nn.Parameter(torch.empty(1, 1, config.drafted, 1, inner))
        self.rank_embedding = nn.Parameter(torch.empty(1, 1, 1, sizes.candidate_topk, inner))

        self.relative_slot_bias = nn.Parameter(torch.empty(sizes.num_heads, 2 * config.block_size - 1))
        self.same_slot_bias = nn.Parameter(torch.empty(sizes.num_heads))
        self.layers = nn.ModuleList(LatticeLayer(sizes, config.norm_eps) for _ in range(sizes.num_layers))
        self.output_norm = Norm(inner, config.norm_eps)

        self.context_proj = nn.Linear(config.width, inner)
        self.anchor_norm = Norm(inner, config.norm_eps)
        self.factor_input_proj = nn.Linear(3 * inner, inner)
        self.out_head = nn.Linear(inner, sizes.factor_dim)
        self.in_head = nn.Linear(inner, sizes.factor_dim)
        self.anchor_out_head = nn.Linear(inner, sizes.factor_dim)

    @torch.no_grad()
    def initialise(self, generator: torch.Generator) -> None:
        """Draw weights with which every slot's likeliest token scores highest, so that it drafts as DFlash does."""
        for name, weight in self.named_parameters():
            if name.endswith("norm.weight"):
                weight.fill_(1)
            elif name.endswith("weight"):
                weight.normal_(std=weight.shape[1] ** -0.5, generator=generator)
                weight[0] = 0  # nothing writes to channel 0, which is put to use below
            else:
                weight.zero_()
        if isinstance(self.token_proj, nn.Linear):  # so that a candidate's token counts as much as its other inputs
            self.token_proj.weight /= _USUAL_EMBEDDING_SIZE

        # Channel 0 is positive for a slot's first candidate alone, and is passed on to its incoming vector.
        self.rank_embedding[..., 0, 0] = self.sizes.hidden_size**0.5 / 2
        self.factor_input_proj.weight[0, 0] = 1
        self.in_head.weight[0, 0] = 1
        # Every outgoing vector points along that channel.
        for outgoing in (self.out_head, self.anchor_out_head):
            outgoing.weight.zero_()
            outgoing.bias[0] = 1

    def forward(self, tokens: Tensor, logprobs: Tensor, hidden: Tensor, context: Tensor, has_context: Tensor) -> Tensor:
        """Return `[blocks, slots, k, k]`: each candidate's score (last axis) after each of the slot before.

        tokens: [blocks, slots, k, hidden size], the candidates' embeddings.
        logprobs: [blocks, slots, k], highest first.
        hidden: [blocks, slots, hidden size], the drafter's outputs.
        context: [blocks, hidden size], the context vector of the token before the anchor, where `has_context` [blocks].
        """
        slots, k = logprobs.shape[1:]  # an engine may draft fewer tokens than were trained
        x = self.token_proj(tokens) + self.pass_hidden_proj(hidden)[:, :, None]

        # The features are each candidate's standing in its slot.
        place = torch.arange(k, device=logprobs.device).expand_as(logprobs)
        behind_best = logprobs - logprobs[..., :1]
        features = torch.stack([logprobs, logprobs.exp(), behind_best, place / max(1, k - 1), (place == 0).float()], -1)
        norm = self.feature_norm  # in float32, even where its weights were gathered in bfloat16
        x = x + self.feature_mlp(F.layer_norm(features, [_FEATURES], norm.weight.float(), norm.bias.float(), norm.eps))
        x = x + (self.slot_embedding[:, :, :slots] + self.rank_embedding)[0]

        # The attention's bias depends only on how far apart the two candidates' slots are.
        numbers = torch.arange(slots, device=self.same_slot_bias.device)
        distance = numbers[:, None] - numbers
        middle = self.relative_slot_bias.shape[1] // 2  # the column for a distance of 0
        by_slots = self.relative_slot_bias[:, middle + distance] + self.same_slot_bias[:, None, None] * (distance == 0)
        bias = by_slots[:, :, None, :, None].expand(-1, -1, k, -1, k).reshape(-1, slots * k, slots * k)
        x = x.flatten(1, 2)
        for layer in self.layers:
            x = layer(x, bias)
        x = self.output_norm(x).unflatten(1, (slots, k))

        anchor = self.anchor_norm(self.context_proj(context) * has_context[:, None])[:, None, None]
        mixed = F.silu(self.factor_input_proj(torch.cat([x, anchor.expand_as(x), x * anchor], -1)))
        incoming = self._unit(self.in_head(mixed))
        from_candidates = self._unit(self.out_head(mixed))[:, :-1]
        from_anchor = self._unit(self.anchor_out_head(anchor)).expand(-1, -1, k, -1)  # all that precedes slot 1
        outgoing = torch.cat([from_anchor, from_candidates], 1)
        return self.sizes.logit_scale * (outgoing @ incoming.mT).float()

    def _unit(self, vectors: Tensor) -> Tensor:
        return F.normalize(vectors.float(), dim=-1, eps=self.sizes.vector_eps)


class LiLiCorr(Drafter):
    """A drafter with a reranker, and perhaps with DFlash2's convolutions."""

    kind = Kind(
        title="LiLiCorr",
        architecture="LiLiCorrDraftModel",
        engines=("vllm", "sglang", "llama.cpp"),
        marker_key="lilicorr_candidate_topk",
        to_keys=_to_keys,
        from_keys=_from_keys,
        uses_rank=True,
        large_defaults={"rank": 1024},
        optional_convolutions=True,
        weights_fix_block_size=True,
        drafts_lattice=True,
        reads_block_outputs=True,
        networks=("lilicorr",),
    )

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__(config, ConvolvedLayer if config.convolutions else Layer)
        self.lilicorr = Reranker(config)

    def initialise(self, generator: torch.Generator, mean: Tensor, std: Tensor) -> None:
        super().initialise(generator, mean, std)
        self.lilicorr.initialise(generator)

    def losses(self, inputs: LossInputs) -> SlotLosses:
        outputs = inputs.block_outputs
        assert outputs is not None
        lm_head = inputs.lm_head
        k = self.lilicorr.sizes.candidate_topk
        labelled = outputs.blocks.labelled[:, 1:]  # [blocks, slots]

        # The reranker reads complete blocks, so the slots beyond an answer's end go through the LM head too. Those
        # copy the first slot's label and teacher, and their loss is never used.
        hidden = outputs.hidden[:, 1:].flatten(0, 1)
        places = inputs.places - inputs.places // outputs.hidden.shape[1] - 1  # each block lost its anchor's column
        sources = places.new_zeros(len(hidden)).index_copy(0, places, torch.arange(len(places), device=places.device))
        teacher = {name: array[sources] for name, array in inputs.slots.teacher.items()}
        slots = replace(inputs.slots, hidden=hidden, labels=inputs.slots.labels[sources], teacher=teacher)
        base = inputs.head_loss(replace(slots, objective=replace(slots.objective, candidates=k)), lm_head)

        candidates = base.candidates  # [blocks * slots, k], as rows of the LM head
        log_normaliser = base.log_normaliser
        if lm_head.scale != 1 or lm_head.cap:  # then the loss's logits are not those that engines rank by
            candidates, log_normaliser = _candidates(slots.hidden, lm_head, k, slots.multiplicity)
        scores, _ = self._scores(outputs, lm_head, candidates, log_normaliser)

        # Each slot is scored after the true token of the slot before, and counts while all labels are candidates.
        is_label = (candidates == slots.labels[:, None]).unflatten(0, labelled.shape)
        label_place = is_label.int().argmax(2)
        previous_place = F.pad(label_place[:, :-1], (1, 0))
        scores = scores.take_along_dim(previous_place[:, :, None, None], 2)[:, :, 0]  # [blocks, slots, k]
        is_reached = (is_label.any(2) & labelled).cumprod(1)

        slot_scores, slot_labels = scores.flatten(0, 1), label_place.flatten()
        by_slot = F.cross_entropy(slot_scores, slot_labels, reduction="none")
        if slots.teacher:  # a penalty: a wrong candidate costs the more, the less the target likes it
            by_slot = by_slot + (slot_scores.softmax(1) * _regret(slots, lm_head, candidates, slot_labels)).sum(1)
        reranker_loss = (by_slot * is_reached.flatten()).sum() / is_reached.sum().clamp(min=1)

        # The trainer takes a weighted mean over the slots, so a term that every slot has is added once.
        loss = base.loss + _RERANKER_WEIGHT * reranker_loss
        correct = is_label.any(2) & (scores.argmax(2) == label_place)
        of_all_slots = replace(base, loss=loss, correct=correct.flatten())
        return SlotLosses(**{name: values.index_select(0, places) for name, values in vars(of_all_slots).items()})

    def drafting(self, outputs: BlockOutputs, lm_head: LMHead) -> Drafting:
        hidden = outputs.hidden[:, 1:]
        candidates, log_normaliser = _candidates(hidden.flatten(0, 1), lm_head, self.lilicorr.sizes.candidate_topk)
        scores, logprobs = self._scores(outputs, lm_head, candidates, log_normaliser)
        # The scores share out what the drafter gives the candidates together. The rest is the chance of other tokens.
        steps = scores.log_softmax(3) + logprobs.logsumexp(2)[:, :, None, None]
        return Drafting(outputs.hidden, lattice=Lattice(candidates.view_as(logprobs), steps))

    def _scores(
        self, outputs: BlockOutputs, lm_head: LMHead, candidates: Tensor, log_normaliser: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the scores `[blocks, slots, k, k]`, and the drafter's log probabilities `[blocks, slots, k]`.

        candidates: [blocks * slots, k], as rows of the LM head. log_normaliser: [blocks * slots], of the full softmax.
        """
        hidden = outputs.hidden[:, 1:]
        # Engines describe the candidates by logits without the scale and the cap that some targets have.
        logits = replace(lm_head, scale=1.0, cap=None).at(hidden.flatten(0, 1), candidates)
        # The candidates' joint probability gets no gradient, which would take one more matmul with the full LM head.
        log_share = (logits.detach().logsumexp(1) - log_normaliser).clamp(max=0)
        logprobs = (logits.log_softmax(1) + log_share[:, None]).unflatten(0, hidden.shape[:2])

        # Engines read the embedding's table without the scale that some targets apply.
        tokens = F.embedding(lm_head.tokens_at(candidates).view_as(logprobs), outputs.embedding.weight)
        anchors = outputs.blocks.anchors
        has_context = outputs.blocks.positions[anchors] > 0
        with autocast(hidden.device, outputs.embedding.weight.dtype):
            context = self.context(outputs.states[anchors - 1])
            return self.lilicorr(tokens, logprobs, hidden, context, has_context), logprobs


@torch.no_grad()
def _candidates(hidden: Tensor, lm_head: LMHead, k: int, multiplicity: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return the k likeliest rows of the LM head `[n, k]`, and the log of the softmax's denominator `[n]`.

    hidden: [n, hidden size]. multiplicity: as in `Slots`.
    """
    candidates = []
    log_normalisers = []
    for chunk in hidden.split(lm_head.chunk_tokens):
        logits = replace(lm_head, scale=1.0, cap=None)(chunk)  # as engines have them
        candidates.append(top_k(logits, k)[1])
        if multiplicity is not None:
            logits += multiplicity.log()
        log_normalisers.append(logits.logsumexp(1))
    return torch.cat(candidates), torch.cat(log_normalisers)


def _regret(slots: Slots, lm_head: LMHead, candidates: Tensor, label_place: Tensor) -> Tensor:
    """`[slots, k]`: by how much the teacher's logit for each candidate is below that for the label, or 0."""
    if "final_hidden" in slots.teacher:
        logits = lm_head.at(slots.teacher["final_hidden"], candidates)
    else:
        named = slots.teacher["teacher_logprobs"][:, None, :-1].float()  # [slots, 1, the teacher's k]
        # A token that the teacher does not name is taken to be as likely as the last that it does.
        last = named.masked_fill(named <= IMPOSSIBLE_LOGIT, 0).amin(2, keepdim=True)
        is_named = candidates[:, :, None] == slots.teacher["teacher_ids"].long()[:, None]
        logits = torch.where(is_named, named, last).amax(2)  # a candidate's own entry, if it has one
        logits = logits.maximum(last[:, 0])  # needed only where that entry is an impossible token's
    return (logits.gather(1, label_place[:, None]) - logits).clamp(min=0)
