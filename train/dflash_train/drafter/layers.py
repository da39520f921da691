"""One layer of the drafter: a Qwen3 decoder layer whose slots also attend to the context from the target's states.

A layer is cut in two around its attention kernel, into `project` and `finish`, so that each half can be compiled.
`ConvolvedLayer`, at the end, is the variant that DFlash2 uses.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dflash_train.drafter.attention import Attend
from dflash_train.drafter.config import DrafterConfig

# The first layer's input is the anchor's token and then the mask token over and over: two distinct vectors a block.
DISTINCT_INPUTS = 2
_BEFORE, _AFTER = 0, 1  # the two convolutions around a sublayer


class Norm(nn.RMSNorm):
    """An RMS norm that computes in float32, even where its weight was gathered in bfloat16."""

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), self.normalized_shape, self.weight.float(), self.eps)


class Rotation(NamedTuple):
    """The rotary position embedding (RoPE) of some positions. Both tensors are `[..., 1, head size / 2]`."""

    cos: Tensor
    sin: Tensor


class ContextKeys(NamedTuple):
    """One layer's keys and values of the context. Both are `[tokens, kv heads, head size]`."""

    key: Tensor
    value: Tensor


# What a layer attends to: the context `[tokens, hidden size]` with its rotation, or else its keys from a KV cache.
Context = tuple[Tensor, Rotation] | ContextKeys


def rotation(positions: Tensor, config: DrafterConfig) -> Rotation:
    exponents = torch.arange(0, config.head_dim, 2, device=positions.device) / config.head_dim
    frequencies = 1.0 / config.rope_theta**exponents
    yarn = config.rope_scaling
    if yarn is None:
        angles = positions[..., None, None] * frequencies
        return Rotation(angles.cos(), angles.sin())

    # YaRN divides the slow frequencies by its factor, keeps the fast ones, and blends those in between. `low` and
    # `high` are the pairs of channels that turn `beta_fast` and `beta_slow` times within the original context.
    pairs, context = len(frequencies), yarn.original_max_position_embeddings
    low = pairs * math.log(context / (2 * math.pi * yarn.beta_fast)) / math.log(config.rope_theta)
    high = pairs * math.log(context / (2 * math.pi * yarn.beta_slow)) / math.log(config.rope_theta)
    last_kept = max(math.floor(low) if yarn.truncate else low, 0)
    first_divided = min(math.ceil(high) if yarn.truncate else high, 2 * pairs - 1)
    blend = (torch.arange(pairs, device=frequencies.device) - last_kept) / (first_divided - last_kept or 0.001)
    angles = positions[..., None, None] * torch.lerp(frequencies, frequencies / yarn.factor, blend.clamp(0, 1))
    return Rotation(yarn.sharpening * angles.cos(), yarn.sharpening * angles.sin())


def rotate(x: Tensor, by: Rotation) -> Tensor:
    """x: [..., heads, head size]. Channel i pairs with channel i + head size / 2."""
    low, high = x.chunk(2, dim=-1)
    return torch.cat([low * by.cos - high * by.sin, high * by.cos + low * by.sin], dim=-1)


class SelfAttention(nn.Module):
    """The weights of a layer's attention. The slots and the context share the key and value projections."""

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        self.head_dim = config.head_dim
        q_size, kv_size = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
        self.q_proj = nn.Linear(config.width, q_size, bias=config.attention_bias)
        self.k_proj = nn.Linear(config.width, kv_size, bias=config.attention_bias)
        self.v_proj = nn.Linear(config.width, kv_size, bias=config.attention_bias)
        self.o_proj = nn.Linear(q_size, config.width, bias=config.attention_bias)
        self.q_norm = Norm(config.head_dim, config.norm_eps)
        self.k_norm = Norm(config.head_dim, config.norm_eps)

    def project_slots(self, x: Tensor, by_slot: Rotation) -> tuple[Tensor, Tensor, Tensor]:
        """Compute the queries, keys and values. If `x` has fewer slots than a block, its last stands for the rest."""
        query = self.q_norm(self.q_proj(x).unflatten(-1, (-1, self.head_dim)))
        key, value = self._keys_and_values(x)
        if missing := by_slot.cos.shape[1] - x.shape[1]:
            query = torch.cat([query, query[:, -1:].expand(-1, missing, -1, -1)], 1)
            key = torch.cat([key, key[:, -1:].expand(-1, missing, -1, -1)], 1)
            value = torch.cat([value, value[:, -1:].expand(-1, missing, -1, -1)], 1)
        query = rotate(query, by_slot)
        key = rotate(key, by_slot)
        dtype = value.dtype  # the norms gave float32, and the attention kernel needs all in one type
        return query.to(dtype), key.to(dtype), value

    def project_context(self, context: Tensor, by_token: Rotation) -> ContextKeys:
        key, value = self._keys_and_values(context)
        return ContextKeys(rotate(key, by_token).to(value.dtype), value)

    def _keys_and_values(self, x: Tensor) -> tuple[Tensor, Tensor]:
        key = self.k_norm(self.k_proj(x).unflatten(-1, (-1, self.head_dim)))
        value = self.v_proj(x).unflatten(-1, (-1, self.head_dim))
        return key, value


class MLP(nn.Module):
    """A SwiGLU feed-forward network."""

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.width, config.intermediate_size, bias=False)
        self.up_proj = nn.Linear(config.width, config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, config.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(nn.Module):
    """Attention and then an MLP, each with a norm before it and a residual connection around it."""

    looks_back = 0  # how many earlier slots a slot's projections depend on

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        self.input_layernorm = Norm(config.width, config.norm_eps)
        self.self_attn = SelfAttention(config)
        self.post_attention_layernorm = Norm(config.width, config.norm_eps)
        self.mlp = MLP(config)

    def forward(self, x: Tensor, context: Context, by_slot: Rotation, attend: Attend, is_first: bool) -> Tensor:
        """x: [blocks, slots, hidden size]."""
        # In the first layer, the later slots would all give the same projections.
        distinct = x[:, : DISTINCT_INPUTS + self.looks_back].contiguous() if is_first else x
        attended = attend(*self.project(distinct, context, by_slot))
        return self.finish(x, attended.flatten(-2).contiguous())

    def project(self, x: Tensor, context: Context, by_slot: Rotation) -> tuple[Tensor, ...]:
        """Do all that comes before the attention kernel, and return the arguments of `Attend`."""
        of_slots = self.project_slots(x, by_slot)
        of_context = context if isinstance(context, ContextKeys) else self.self_attn.project_context(*context)
        return *of_slots, *of_context

    def project_slots(self, x: Tensor, by_slot: Rotation) -> tuple[Tensor, Tensor, Tensor]:
        return self.self_attn.project_slots(self.input_layernorm(x), by_slot)

    def finish(self, x: Tensor, attended: Tensor) -> Tensor:
        """Do all that comes after the attention kernel."""
        x = x + self.self_attn.o_proj(attended)
        return x + self.mlp(self.post_attention_layernorm(x))


class Convolutions(nn.Module):
    """DFlash2's two short causal convolutions along the block, before and after one sublayer.

    Each has a kernel for every channel. The sublayer's input adds to that kernel at every slot, by one amount for each
    group of channels.
    """

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        taps = config.conv_kernel_size
        groups = config.width // config.conv_group_size
        self.base_kernel = nn.Parameter(torch.empty(2, taps, config.width))
        self.kernel_projection = nn.Linear(config.width, 2 * taps * groups, bias=False)

    @torch.no_grad()
    def set_to_identity(self) -> None:
        self.kernel_projection.weight.zero_()
        self.base_kernel.zero_()
        self.base_kernel[:, 0] = 1  # tap 0 is the slot itself

    def forward(self, side: int, x: Tensor, sublayer_input: Tensor) -> Tensor:
        """Apply the convolution of that side to `x`. Both tensors are `[blocks, slots, hidden size]`."""
        base = self.base_kernel[side].float()  # [taps, hidden size]
        taps = len(base)
        projection = self.kernel_projection.weight.chunk(2)[side]
        change = F.linear(sublayer_input, projection).unflatten(2, (taps, -1, 1))  # [blocks, slots, taps, groups, 1]
        by_group = (change.shape[3], -1)
        slots = x.shape[1]
        result = x.new_zeros(())
        for tap in range(taps):
            # Each slot gets the input from `tap` slots earlier, or zeros where that is before the block.
            earlier = F.pad(x, (0, 0, tap, 0))[:, :slots].unflatten(2, by_group)
            result = result + earlier * (base[tap].view(by_group) + change[:, :, tap])
        return result.flatten(2).to(x.dtype)


class ConvolvedLayer(Layer):
    """A layer with convolutions around both sublayers. The context does not go through them."""

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__(config)
        self.attention_conv = Convolutions(config)
        self.mlp_conv = Convolutions(config)
        self.looks_back = config.conv_kernel_size - 1

    def project_slots(self, x: Tensor, by_slot: Rotation) -> tuple[Tensor, Tensor, Tensor]:
        normed = self.input_layernorm(x)
        convolved = self.attention_conv(_BEFORE, normed, normed)
        return self.self_attn.project_slots(convolved, by_slot)

    def finish(self, x: Tensor, attended: Tensor) -> Tensor:
        # The input is normed again, because in the first layer `project` saw only some of its slots.
        x = x + self.attention_conv(_AFTER, self.self_attn.o_proj(attended), self.input_layernorm(x))
        normed = self.post_attention_layernorm(x)
        from_mlp = self.mlp(self.mlp_conv(_BEFORE, normed, normed))
        return x + self.mlp_conv(_AFTER, from_mlp, normed)
