"""The DFlash drafter, under the weight names that engines load. It knows nothing of devices or files.

It is also the backbone of the drafters in `kinds`, which override its last few methods.
"""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dflash_shared.target_head import Embedding, Head
from dflash_train.data.blocks import Blocks
from dflash_train.drafter.attention import Attend, Attention, plain_attention
from dflash_train.drafter.config import DrafterConfig
from dflash_train.loss.losses import HeadLoss, SlotLosses, Slots

Rotation = tuple[Tensor, Tensor]
Weigh = Callable[[Tensor], Tensor]  # from the slots' label probabilities to their weights


class Norm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        """In float32, even where the weights were gathered in bfloat16."""
        return F.rms_norm(x.float(), self.normalized_shape, self.weight.float(), self.eps)


def rotation(positions: Tensor, config: DrafterConfig) -> Rotation:
    exponents = torch.arange(0, config.head_dim, 2, device=positions.device) / config.head_dim
    angles = positions[..., None, None] * (1.0 / config.rope_theta**exponents)
    return angles.cos(), angles.sin()


def rotate(x: Tensor, by: Rotation) -> Tensor:
    """x: [..., heads, head size]. Channel i pairs with channel i + head size / 2."""
    (cos, sin), (low, high) = by, x.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


def _repeat_last_slot(x: Tensor, slots: int) -> Tensor:
    """x: [blocks, some slots, heads, head size]."""
    missing = slots - x.shape[1]
    return torch.cat([x, x[:, -1:].expand(-1, missing, -1, -1)], 1) if missing else x


class SelfAttention(nn.Module):
    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        self.head_dim = config.head_dim
        queries, keys = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
        self.q_proj = nn.Linear(config.width, queries, bias=False)
        self.k_proj = nn.Linear(config.width, keys, bias=False)
        self.v_proj = nn.Linear(config.width, keys, bias=False)
        self.o_proj = nn.Linear(queries, config.width, bias=False)
        self.q_norm = Norm(config.head_dim, config.norm_eps)
        self.k_norm = Norm(config.head_dim, config.norm_eps)

    def project(self, x: Tensor, context: Tensor, rotations: tuple[Rotation, Rotation]) -> tuple[Tensor, ...]:
        """The arguments of `Attend`. If `x` has fewer slots than a block, its last stands for the rest."""
        by_slot, by_token = rotations
        block_size = by_slot[0].shape[1]
        own = self.q_norm(self._heads(self.q_proj(x))), *self._keys_and_values(x)
        query, key, value = (_repeat_last_slot(each, block_size) for each in own)
        context_key, context_value = self._keys_and_values(context)
        rotated = rotate(query, by_slot), rotate(key, by_slot), rotate(context_key, by_token)
        query, key, context_key = (each.to(value.dtype) for each in rotated)
        return query, key, value, context_key, context_value

    def _keys_and_values(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.k_norm(self._heads(self.k_proj(x))), self._heads(self.v_proj(x))

    def _heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, self.head_dim))


class MLP(nn.Module):
    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.width, config.intermediate_size, bias=False)
        self.up_proj = nn.Linear(config.width, config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, config.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(nn.Module):
    looks_back = 0  # how many earlier slots a slot's projections depend on

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        self.input_layernorm = Norm(config.width, config.norm_eps)
        self.self_attn = SelfAttention(config)
        self.post_attention_layernorm = Norm(config.width, config.norm_eps)
        self.mlp = MLP(config)

    def forward(
        self, x: Tensor, context: Tensor, rotations: tuple[Rotation, Rotation], attend: Attend, is_first: bool
    ) -> Tensor:
        # The first layer's input is the mask token in all slots but the anchor's, so few need to be projected.
        distinct = x[:, : 2 + self.looks_back].contiguous() if is_first else x
        attended = attend(*self.project(distinct, context, rotations))
        return self.finish(x, attended.flatten(-2).contiguous())

    def project(self, x: Tensor, context: Tensor, rotations: tuple[Rotation, Rotation]) -> tuple[Tensor, ...]:
        return self.self_attn.project(self.input_layernorm(x), context, rotations)

    def finish(self, x: Tensor, attended: Tensor) -> Tensor:
        x = x + self.self_attn.o_proj(attended)
        return x + self.mlp(self.post_attention_layernorm(x))


class Drafter(nn.Module):
    title: ClassVar[str] = "DFlash"
    architecture: ClassVar[str] = "DFlashDraftModel"
    method: ClassVar[str] = "dflash"  # the name under which vLLM and SGLang serve it
    rank_key: ClassVar[str | None] = None  # in a published config, if it has tables for the token before a slot
    drafts_from_anchor: ClassVar[bool] = False  # whether engines let it
    layer_class: ClassVar[type[Layer]] = Layer
    input_scale: Tensor

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        self.config = config
        self.fc = nn.Linear(len(config.layers) * config.width, config.width, bias=False)
        self.hidden_norm = Norm(config.width, config.norm_eps)
        self.layers = nn.ModuleList(self.layer_class(config) for _ in config.windows)
        self.norm = Norm(config.width, config.norm_eps)
        # Deep layers and a few channels are many times larger than the rest, and would drown them out.
        self.register_buffer("input_scale", torch.ones(len(config.layers), config.width))

    @classmethod
    def from_weights(cls, config: DrafterConfig, weights: dict[str, Tensor]) -> Self:
        """It uses these very tensors."""
        with torch.device("meta"):
            drafter = cls(config)
        drafter.load_state_dict(weights, assign=True)
        return drafter

    def initialise(self, generator: torch.Generator, mean: Tensor, std: Tensor) -> None:
        """mean, std: [layers, width], of the states."""
        for name, module in self.named_modules():
            if isinstance(module, nn.Linear) and name.endswith(("fc", "_proj")):  # a successor draws its own afterwards
                nn.init.normal_(module.weight, std=0.02, generator=generator)
            elif isinstance(module, Norm):
                nn.init.ones_(module.weight)
        # The root mean square, since `fc` has no bias that could take a mean away.
        size = torch.hypot(mean, std)
        self.input_scale.copy_(1 / size.maximum(0.01 * size.mean(1, keepdim=True)).clamp(min=1e-8))

    def served_weights(self) -> dict[str, Tensor]:
        """The same function without `input_scale`, which engines do not have: it is folded into `fc`."""
        weights = dict(self.state_dict())
        weights["fc.weight"] = weights["fc.weight"] * weights.pop("input_scale").flatten()
        return weights

    def context(self, states: Tensor) -> Tensor:
        mixed = self.fc((states * self.input_scale).flatten(1))
        return self.hidden_norm(mixed).to(mixed.dtype)  # once, and not again by every layer's products

    def forward(
        self, states: Tensor, blocks: Blocks, embedding: Embedding, attention: Attention = plain_attention
    ) -> Tensor:
        """states: [tokens, layers, width]. Returns `[blocks, 1 + drafted, width]`, in line with the labels."""
        config = self.config
        context = self.context(states)
        x = embedding(blocks.tokens[:, : blocks.size].masked_fill(blocks.slots > 0, config.mask_token_id))
        x = x.to(context.dtype)  # the residual stream has the type of the products, as it has in an engine
        rotations = rotation(blocks.slot_positions, config), rotation(blocks.positions, config)
        attend = {pattern: attention(blocks, pattern) for pattern in set(config.attention_patterns)}
        for layer, pattern in zip(self.layers, config.attention_patterns, strict=True):
            x = layer(x, context, rotations, attend[pattern], layer is self.layers[0])
        return self.output(x)

    def output(self, x: Tensor) -> Tensor:
        normed = self.norm(x)
        return F.pad(normed, (0, 0, 1, 0)) if self.config.sample_from_anchor else normed

    # From here on, `hidden` is `[slots, width]`, and `previous` holds the token before each slot's own.

    @property
    def candidates(self) -> int:
        """The drafted token is among this many of the highest logits."""
        return 1

    def own_head(self, head: Head) -> Head:
        """The head that `head_input` goes into, from the target's or from an earlier result, which it may change."""
        return head

    def head_input(self, hidden: Tensor, previous: Tensor) -> Tensor:
        return hidden

    def choose(self, logits: Tensor, hidden: Tensor, previous: Tensor) -> Tensor:
        return logits.argmax(1)

    def losses(self, slots: Slots, previous: Tensor, head: Head, through: HeadLoss, weigh: Weigh) -> SlotLosses:
        return through(slots, head, None)

    @staticmethod
    def why_shape_is_invalid(config: DrafterConfig) -> str | None:
        """Why it cannot have this shape."""
        return None

    @staticmethod
    def to_keys(config: DrafterConfig) -> dict[str, Any]:
        """Beyond DFlash's."""
        return {}

    @staticmethod
    def from_keys(keys: dict[str, Any], weights: dict[str, Tensor]) -> dict[str, Any]:
        """Fields of the config, beyond DFlash's. It may put weights into our form."""
        return {}
