"""The DFlash drafter, under the weight names that engines load. It knows nothing of devices or files.

The target's states become one context vector for each token. A block is an anchor's token followed by mask tokens.
Its slots attend to the context before the anchor and to each other, so one pass drafts every token of the block.

`Drafter` is the model. The records before it are the arguments and results of the methods that a successor overrides.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Self, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dflash_shared.target_head import Embedding, LMHead
from dflash_train.data.blocks import Blocks
from dflash_train.drafter.attention import Attention, plain_attention
from dflash_train.drafter.config import DrafterConfig, Kind
from dflash_train.drafter.layers import Context, ContextKeys, Convolutions, Layer, Norm, rotate, rotation
from dflash_train.loss.distances import Slots
from dflash_train.loss.losses import HeadLoss, SlotLosses
from dflash_train.settings import ResolvedSettings

INITIAL_STD = 0.02
_SMALLEST_CHANNEL = 0.01  # of its layer's mean size; a channel below that is not scaled up any further
_TOKENS_AT_ONCE = 2048  # in `cache`, since `context` makes copies of the states that it is given

# For `add_local_attention`.
_PATTERN_STD = 3 * INITIAL_STD  # so the constant part of a query or key outweighs its random part
_CONTEXT_SHARE = 0.5  # the length of a context vector's constant part, over that of its random part
_SLOWEST_TURN = 0.03  # radians a position; a slower pair of channels cannot tell near from far


@dataclass(frozen=True)
class BlockOutputs:
    """What the drafter's forward pass made of some blocks, with the inputs of that pass."""

    hidden: Tensor  # [blocks, 1 + drafted, hidden size], in line with `blocks.tokens`
    blocks: Blocks
    states: Tensor  # [tokens, layers, hidden size]
    embedding: Embedding

    @property
    def previous(self) -> Tensor:
        """`[blocks, 1 + drafted]`: the answer's token before each slot's own. The anchor's column has no meaning."""
        return self.blocks.tokens.roll(1, 1)


@dataclass(frozen=True)
class LossInputs:
    """What `Drafter.losses` is given for one packed sequence."""

    slots: Slots  # the labelled ones, block after block, with the drafter's outputs at them
    places: Tensor  # [slots]: where each of them is in the flattened `[blocks, 1 + drafted]`
    previous: Tensor  # [slots]: the answer's token before each slot's label
    lm_head: LMHead  # from `own_lm_head`, perhaps narrowed to a sample of the vocabulary
    head_loss: HeadLoss  # computes the run's own loss through an LM head
    weigh: Callable[[Tensor], Tensor]  # from the drafter's probability of each slot's label to that slot's loss weight
    settings: ResolvedSettings  # for any that belong to the kind's own loss
    block_outputs: BlockOutputs | None = None  # only if the kind asks; a compiled run pads it with unlabelled blocks


@dataclass(frozen=True)
class Lattice:
    """A few candidates for each drafted slot, and how likely each is after each candidate of the slot before."""

    tokens: Tensor  # [blocks, drafted, k]
    # [blocks, drafted, k before, k]: log probabilities. The first slot follows the anchor, so its k rows are the same.
    steps: Tensor

    def greedy_path(self) -> Tensor:
        """`[blocks, drafted]`: the tokens that are drafted, each the likeliest after the one before."""
        blocks = torch.arange(len(self.tokens), device=self.tokens.device)
        place = torch.zeros_like(blocks)
        path = []
        for tokens, steps in zip(self.tokens.unbind(1), self.steps.unbind(1), strict=True):
            place = steps[blocks, place].argmax(1)
            path.append(tokens[blocks, place])
        return torch.stack(path, 1)


@dataclass(frozen=True)
class Drafting:
    """How some blocks' tokens are drafted in replay.

    A draft counts only up to its first mistake. So a slot may take the answer's tokens before it for the drafted ones,
    but it must not look at its own label or at later ones.
    """

    head_input: Tensor  # [blocks, 1 + drafted, the LM head's inputs], from which it computes each slot's logits
    # Takes one slot's logits `[n, vocabulary]` in n of the blocks, the numbers of those blocks and that of the slot.
    # Returns the n drafted tokens.
    choose: Callable[[Tensor, Tensor, int], Tensor] = lambda logits, blocks, slot: logits.argmax(1)
    candidates: int = 1  # `choose` stays among this many of the highest logits, which lets replay skip sure misses
    lattice: Lattice | None = None  # if there is one, chains and trees come from it, and `choose` is not called


class Drafter(nn.Module):
    """DFlash, and the base class of its successors."""

    kind: ClassVar[Kind] = Kind(
        title="DFlash",
        architecture="DFlashDraftModel",
        engines=("vllm", "sglang", "llama.cpp", "tensorrt-llm", "dflash", "transformers"),
        sample_from_anchor=False,
    )
    input_scale: Tensor

    def __init__(self, config: DrafterConfig, layer_class: type[Layer] = Layer) -> None:
        super().__init__()
        self.config = config
        self.fc = nn.Linear(len(config.layers) * config.width, config.width, bias=False)
        self.hidden_norm = Norm(config.width, config.norm_eps)
        self.layers = cast(list[Layer], nn.ModuleList(layer_class(config) for _ in config.windows))
        self.norm = Norm(config.width, config.norm_eps)
        # Deep layers and a few channels are many times larger than the rest, and would drown them out.
        self.register_buffer("input_scale", torch.ones(len(config.layers), config.width))

    @classmethod
    def from_weights(cls, config: DrafterConfig, weights: dict[str, Tensor]) -> Self:
        """Build a drafter around these tensors, without copying them."""
        with torch.device("meta"):
            drafter = cls(config)
        drafter.load_state_dict(weights, assign=True)
        return drafter

    def initialise(self, generator: torch.Generator, mean: Tensor, std: Tensor) -> None:
        """Draw the first weights, and scale the inputs by the states' `mean` and `std`, both `[layers, hidden size]`.

        A successor calls this and then sets its own weights, so that one seed gives every kind the same backbone.
        """
        for name, module in self.named_modules():
            if name.partition(".")[0] in self.kind.networks:
                continue
            if isinstance(module, nn.Linear) and name.endswith(("fc", "_proj")):
                nn.init.normal_(module.weight, std=INITIAL_STD, generator=generator)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)
            elif isinstance(module, Norm):
                nn.init.ones_(module.weight)
            elif isinstance(module, Convolutions):
                module.set_to_identity()
        # A channel's size is its root mean square, since `fc` has no bias that could take a mean away.
        size = torch.hypot(mean, std)
        smallest = _SMALLEST_CHANNEL * size.mean(1, keepdim=True)
        self.input_scale.copy_(1 / size.maximum(smallest).clamp(min=1e-8))

    def served_weights(self) -> dict[str, Tensor]:
        """Return the weights with `input_scale` folded into `fc`, because engines have no such scale."""
        weights = dict(self.state_dict())
        input_scale = weights.pop("input_scale")
        weights["fc.weight"] = weights["fc.weight"] * input_scale.flatten()
        return weights

    def forward(
        self, states: Tensor, blocks: Blocks, embedding: Embedding, attention: Attention = plain_attention
    ) -> Tensor:
        """states: [tokens, layers, hidden size]. Returns `[blocks, 1 + drafted, hidden size]`, like `blocks.tokens`."""
        context = self.context(states), rotation(blocks.positions, self.config)
        return self.forward_cached([context] * len(self.layers), blocks, embedding, attention)

    def cache(self, states: Tensor) -> list[ContextKeys]:
        """Compute each layer's keys and values of one document, as an engine's KV cache holds them."""
        positions = torch.arange(len(states), device=states.device)
        pieces_by_layer: list[list[ContextKeys]] = [[] for _ in self.layers]
        for first in range(0, len(states), _TOKENS_AT_ONCE):
            tokens = slice(first, first + _TOKENS_AT_ONCE)
            context = self.context(states[tokens])
            by_token = rotation(positions[tokens], self.config)
            for layer, pieces in zip(self.layers, pieces_by_layer, strict=True):
                pieces.append(layer.self_attn.project_context(context, by_token))
        return [ContextKeys(*map(torch.cat, zip(*pieces, strict=True))) for pieces in pieces_by_layer]

    def forward_cached(
        self, contexts: Sequence[Context], blocks: Blocks, embedding: Embedding, attention: Attention
    ) -> Tensor:
        """Like `forward`, with each layer's context given, such as the `cache` of the blocks' one document."""
        config = self.config
        input_tokens = blocks.tokens[:, : blocks.size].masked_fill(blocks.slots > 0, config.mask_token_id)
        x = embedding(input_tokens).to(contexts[0][0].dtype)  # the compute dtype, as in an engine's residual stream
        by_slot = rotation(blocks.slot_positions, config)
        # Layers with the same pattern share one attention mask.
        attend = {pattern: attention(blocks, pattern) for pattern in set(config.attention_patterns)}
        layers = [
            partial(layer, context=context, by_slot=by_slot, attend=attend[pattern], is_first=layer is self.layers[0])
            for layer, context, pattern in zip(self.layers, contexts, config.attention_patterns, strict=True)
        ]
        return self.through_layers(x, layers, blocks)

    def context(self, states: Tensor) -> Tensor:
        """Mix each token's states from the anchor layers into one vector: `[tokens, hidden size]`."""
        mixed = self.fc((states * self.input_scale).flatten(1))
        return self.hidden_norm(mixed).to(mixed.dtype)  # cast once here, and not again by every layer's matmuls

    def output(self, x: Tensor) -> Tensor:
        normed = self.norm(x)
        if self.config.sample_from_anchor:  # slot k drafts token k + 1, so it moves one place to stand at its label
            return F.pad(normed, (0, 0, 1, 0))
        return normed

    # A successor may override the methods below.

    def initialise_from(self, lm_head: LMHead) -> None:
        """After `initialise`, set any weights that derive from the target's LM head, which may be on another device."""

    def through_layers(self, x: Tensor, layers: Sequence[Callable[[Tensor], Tensor]], blocks: Blocks) -> Tensor:
        """Turn the slots' embeddings into the outputs that `losses` and `drafting` get. It must not read the labels."""
        for layer in layers:
            x = layer(x)
        return self.output(x)

    def losses(self, inputs: LossInputs) -> SlotLosses:
        """Compute each labelled slot's loss, which the trainer then weights and sums.

        No shape may depend on a tensor's values, as with a boolean index: cost estimates trace this on fake tensors.
        """
        return inputs.head_loss(inputs.slots, inputs.lm_head)

    def drafting(self, outputs: BlockOutputs, lm_head: LMHead) -> Drafting:
        """Say how these blocks' tokens are drafted. In DFlash each slot takes its likeliest token."""
        return Drafting(outputs.hidden)

    def own_lm_head(self, lm_head: LMHead) -> LMHead:
        """Return the LM head that gives this drafter's logits.

        The argument is the target's LM head, or an earlier result, which is then brought up to date in place.
        """
        return lm_head


@torch.no_grad()
def add_local_attention(drafter: Drafter, embedding: Embedding, mean: Tensor) -> None:
    """`--local-start`: change a drafter's random weights, on the CPU, so that it attends to the last few positions.

    What a slot most needs is its anchor and the states just before that. With random weights it attends to the entire
    document about evenly, and spends much of a short run on finding them.

    RoPE makes a score depend on distance. If all keys are one vector, and a query is that vector rotated back by d
    positions, the score is highest for the key that is d positions back. The layers have no biases to hold such
    constant vectors, so they are read from a direction that all the inputs share. Only the values of weights change,
    and the drafter is served like any other. At a large hidden size, a layer's random output drowns that direction, so
    only the first layer begins this way.

    mean: [layers, hidden size], that of the states.
    """
    config = drafter.config
    # The shared direction lies between the mask token's embedding and the mean one, which anchors share.
    mask_direction = F.normalize(embedding.weight[config.mask_token_id].float(), dim=0)
    mean_direction = F.normalize(embedding.weight.mean(0).float(), dim=0)
    direction = F.normalize(mask_direction + mean_direction, dim=0).cpu()

    # Make `fc` turn the states' mean, which every token has, into that direction.
    scaled_mean = (mean * drafter.input_scale).flatten()
    # Its dot product with a token's states is about 1. The added 1 keeps it small if the states have hardly any mean.
    mean_detector = scaled_mean / (scaled_mean.square().sum() + 1)
    random_length = INITIAL_STD * math.sqrt(drafter.fc.weight.numel())
    drafter.fc.weight += _CONTEXT_SHARE * random_length * torch.outer(direction, mean_detector)

    # The constant key has a root mean square of 1, and zeros in the pairs of channels that rotate slowly.
    pairs = config.head_dim // 2
    frequencies = config.rope_theta ** -(torch.arange(pairs) / pairs)  # before YaRN, which keeps the fast ones
    key = F.pad((frequencies > _SLOWEST_TURN).float(), (0, pairs))
    key = key / key.square().mean().sqrt()

    # The heads look back from one position to a little over a block, so that the last slot reaches the context too.
    distances = torch.linspace(1, config.block_size + 1, config.num_heads).round()
    queries = rotate(key, rotation(-distances, config))
    keys = key.repeat(config.num_kv_heads)
    for layer in drafter.layers:
        layer.self_attn.q_proj.weight += _PATTERN_STD * torch.outer(queries.flatten(), direction)
        layer.self_attn.k_proj.weight += _PATTERN_STD * torch.outer(keys, direction)
