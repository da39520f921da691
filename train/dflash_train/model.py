"""The drafter, under the weight names that engines load. It knows nothing of devices, losses or files."""

import torch
import torch.nn.functional as F
from pydantic import BaseModel
from torch import Tensor, nn

from dflash_shared.store.head import Embedding
from dflash_train.attention import Attend, Attention, plain_attention
from dflash_train.blocks import Blocks

Rotation = tuple[Tensor, Tensor]


class DrafterConfig(BaseModel):
    width: int
    layers: list[int]  # the target's anchor layers
    block_size: int
    mask_token_id: int
    windows: list[int | None]  # one for each of the drafter's layers; None is full attention
    num_heads: int
    num_kv_heads: int
    head_dim: int
    intermediate_size: int
    rope_theta: float
    norm_eps: float = 1e-6
    control: bool = False  # trained, and so to be judged, on states that carry no information


class Norm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.float())


def rotation(positions: Tensor, config: DrafterConfig) -> Rotation:
    exponents = torch.arange(0, config.head_dim, 2, device=positions.device) / config.head_dim
    angles = positions[..., None, None] * (1.0 / config.rope_theta**exponents)
    return angles.cos(), angles.sin()


def rotate(x: Tensor, by: Rotation) -> Tensor:
    """x: [..., heads, head size]. Channel i pairs with channel i + head size / 2."""
    (cos, sin), (low, high) = by, x.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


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
        """The arguments of `Attend`."""
        key, value = self._keys_and_values(x, rotations[0])
        query = rotate(self.q_norm(self._heads(self.q_proj(x))), rotations[0]).to(value.dtype)
        return query, key, value, *self._keys_and_values(context, rotations[1])

    def _keys_and_values(self, x: Tensor, by: Rotation) -> tuple[Tensor, Tensor]:
        value = self._heads(self.v_proj(x))
        return rotate(self.k_norm(self._heads(self.k_proj(x))), by).to(value.dtype), value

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
    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        self.input_layernorm = Norm(config.width, config.norm_eps)
        self.self_attn = SelfAttention(config)
        self.post_attention_layernorm = Norm(config.width, config.norm_eps)
        self.mlp = MLP(config)

    def forward(self, x: Tensor, context: Tensor, rotations: tuple[Rotation, Rotation], attend: Attend) -> Tensor:
        return self.finish(x, attend(*self.project(x, context, rotations)).flatten(-2).contiguous())

    def project(self, x: Tensor, context: Tensor, rotations: tuple[Rotation, Rotation]) -> tuple[Tensor, ...]:
        return self.self_attn.project(self.input_layernorm(x), context, rotations)

    def finish(self, x: Tensor, attended: Tensor) -> Tensor:
        x = x + self.self_attn.o_proj(attended)
        return x + self.mlp(self.post_attention_layernorm(x))


class Drafter(nn.Module):
    input_scale: Tensor

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        self.config = config
        self.fc = nn.Linear(len(config.layers) * config.width, config.width, bias=False)
        self.hidden_norm = Norm(config.width, config.norm_eps)
        self.layers = nn.ModuleList(Layer(config) for _ in config.windows)
        self.norm = Norm(config.width, config.norm_eps)
        # Deep layers and a few channels are many times larger than the rest, and would drown them out.
        self.register_buffer("input_scale", torch.ones(len(config.layers), config.width))

    @classmethod
    def from_weights(cls, config: DrafterConfig, weights: dict[str, Tensor]) -> "Drafter":
        """It uses these very tensors."""
        with torch.device("meta"):
            drafter = cls(config)
        drafter.load_state_dict(weights, assign=True)
        return drafter

    def initialise(self, generator: torch.Generator, mean: Tensor, std: Tensor) -> None:
        """mean, std: [layers, width], of the states."""
        for module in self.modules():
            if isinstance(module, nn.Linear):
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
        return self.hidden_norm(self.fc((states * self.input_scale).flatten(1)))

    def forward(
        self, states: Tensor, blocks: Blocks, embedding: Embedding, attention: Attention = plain_attention
    ) -> Tensor:
        """states: [tokens, layers, width]. Returns the head's inputs, `[blocks, slots, width]`."""
        config = self.config
        context = self.context(states)
        x = embedding(blocks.tokens.masked_fill(blocks.slots > 0, config.mask_token_id))
        rotations = rotation(blocks.slot_positions, config), rotation(blocks.positions, config)
        attend = {window: attention(blocks, window) for window in set(config.windows)}
        for layer, window in zip(self.layers, config.windows, strict=True):
            x = layer(x, context, rotations, attend[window])
        return self.norm(x)
