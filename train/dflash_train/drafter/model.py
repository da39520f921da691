"""The DFlash drafter, under the weight names that engines load. It knows nothing of devices or files.

The target's states become one context vector for each token. A block is an anchor's token followed by mask tokens.
Its slots attend to the context before the anchor and to each other, so one pass drafts the whole block.
"""

from typing import ClassVar, Self, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dflash_shared.target_head import Embedding, Head
from dflash_train.data.blocks import Blocks
from dflash_train.drafter.attention import Attention, plain_attention
from dflash_train.drafter.config import DrafterConfig
from dflash_train.drafter.interface import BlockOutputs, Drafting, Kind, LossInputs
from dflash_train.drafter.layers import ContextKeys, Layer, Norm, Rotations, rotation
from dflash_train.loss.slots import SlotLosses

INITIAL_STD = 0.02
_SMALLEST_CHANNEL = 0.01  # of its layer's mean size; a channel below that is not scaled up any further
_TOKENS_AT_ONCE = 2048  # in `cache`, since `context` makes copies of the states that it is given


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
        self.layers = nn.ModuleList(layer_class(config) for _ in config.windows)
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
        """Draw the first weights, and scale the inputs by the states' `mean` and `std`, both `[layers, width]`.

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
        """states: [tokens, layers, width]. Returns `[blocks, 1 + drafted, width]`, in line with `blocks.tokens`."""
        config = self.config
        context = self.context(states)
        x = self._embedded(blocks, embedding, context.dtype)
        rotations = Rotations(
            by_slot=rotation(blocks.slot_positions, config),
            by_token=rotation(blocks.positions, config),
        )
        # Layers with the same pattern share one attention mask.
        attend = {pattern: attention(blocks, pattern) for pattern in set(config.attention_patterns)}
        for layer, pattern in zip(self.layers, config.attention_patterns, strict=True):
            is_first = layer is self.layers[0]
            x = layer(x, context, rotations, attend[pattern], is_first)
        return self.output(x)

    def cache(self, states: Tensor) -> list[ContextKeys]:
        """Compute each layer's keys and values of one document, as an engine's KV cache holds them."""
        positions = torch.arange(len(states), device=states.device)
        pieces_by_layer: list[list[ContextKeys]] = [[] for _ in self.layers]
        for first in range(0, len(states), _TOKENS_AT_ONCE):
            tokens = slice(first, first + _TOKENS_AT_ONCE)
            context = self.context(states[tokens])
            by_token = rotation(positions[tokens], self.config)
            for layer, pieces in zip(self.typed_layers, pieces_by_layer, strict=True):
                pieces.append(layer.self_attn.project_context(context, by_token))
        return [ContextKeys.joined(pieces) for pieces in pieces_by_layer]

    def forward_cached(
        self, cache: list[ContextKeys], blocks: Blocks, embedding: Embedding, attention: Attention
    ) -> Tensor:
        """Like `forward`, for blocks of the one document whose `cache` is given."""
        config = self.config
        x = self._embedded(blocks, embedding, cache[0].value.dtype)
        by_slot = rotation(blocks.slot_positions, config)
        attend = {pattern: attention(blocks, pattern) for pattern in set(config.attention_patterns)}
        for layer, keys, pattern in zip(self.typed_layers, cache, config.attention_patterns, strict=True):
            is_first = layer is self.layers[0]
            x = layer.forward_cached(x, keys, by_slot, attend[pattern], is_first)
        return self.output(x)

    @property
    def typed_layers(self) -> list[Layer]:
        """The layers with their type, which a `ModuleList` does not keep."""
        return cast(list[Layer], list(self.layers))

    def _embedded(self, blocks: Blocks, embedding: Embedding, dtype: torch.dtype) -> Tensor:
        """Start the residual stream. It has the type of the products, as it has in an engine."""
        input_tokens = blocks.tokens[:, : blocks.size].masked_fill(blocks.slots > 0, self.config.mask_token_id)
        return embedding(input_tokens).to(dtype)

    def context(self, states: Tensor) -> Tensor:
        """Mix each token's states from the anchor layers into one vector: `[tokens, width]`."""
        mixed = self.fc((states * self.input_scale).flatten(1))
        return self.hidden_norm(mixed).to(mixed.dtype)  # cast once here, and not again by every layer's products

    def output(self, x: Tensor) -> Tensor:
        normed = self.norm(x)
        if self.config.sample_from_anchor:  # slot k drafts token k + 1, so it moves one place to stand at its label
            return F.pad(normed, (0, 0, 1, 0))
        return normed

    # A successor may override the three methods below.

    def losses(self, inputs: LossInputs) -> SlotLosses:
        """Compute each labelled slot's loss, which the trainer then weights and sums.

        No shape may depend on a tensor's values, as with a boolean index: a run's account traces this on fake tensors.
        """
        return inputs.head_loss(inputs.slots, inputs.head)

    def drafting(self, outputs: BlockOutputs, head: Head) -> Drafting:
        """Say how these blocks' tokens are drafted. In DFlash each slot takes its likeliest token."""
        return Drafting(outputs.hidden)

    def own_head(self, head: Head) -> Head:
        """Return the head that gives this drafter's logits.

        The argument is the target's head, or an earlier result, which is then brought up to date in place.
        """
        return head
