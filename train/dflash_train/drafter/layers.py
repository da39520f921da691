"""One layer of the drafter: a Qwen3 decoder layer whose slots also attend to the context from the target's states.

A layer is cut in two around its attention kernel, into `project` and `finish`, so that each half can be compiled.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dflash_train.drafter.attention import Attend
from dflash_train.drafter.config import DrafterConfig

# The first layer's input is the anchor's token and then the mask token over and over: two distinct vectors a block.
DISTINCT_INPUTS = 2


class Norm(nn.RMSNorm):
    """An RMS norm that computes in float32, even where its weight was gathered in bfloat16."""

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), self.normalized_shape, self.weight.float(), self.eps)


class Rotation(NamedTuple):
    """The rotary position embedding (RoPE) of some positions. Both tensors are `[..., 1, head size / 2]`."""

    cos: Tensor
    sin: Tensor


class Rotations(NamedTuple):
    by_slot: Rotation  # for the blocks' queries and keys
    by_token: Rotation  # for the context's keys


def rotation(positions: Tensor, config: DrafterConfig) -> Rotation:
    exponents = torch.arange(0, config.head_dim, 2, device=positions.device) / config.head_dim
    frequencies = 1.0 / config.rope_theta**exponents
    angles = positions[..., None, None] * frequencies
    return Rotation(angles.cos(), angles.sin())


def _rotate(x: Tensor, by: Rotation) -> Tensor:
    """x: [..., heads, head size]. Channel i pairs with channel i + head size / 2."""
    low, high = x.chunk(2, dim=-1)
    return torch.cat([low * by.cos - high * by.sin, high * by.cos + low * by.sin], dim=-1)


def _repeat_last_slot(x: Tensor, slots: int) -> Tensor:
    """Fill `[blocks, some slots, heads, head size]` up to `slots` with copies of its last slot."""
    missing = slots - x.shape[1]
    if not missing:
        return x
    return torch.cat([x, x[:, -1:].expand(-1, missing, -1, -1)], 1)


class SelfAttention(nn.Module):
    """The weights of a layer's attention. The slots and the context share the key and value projections."""

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        self.head_dim = config.head_dim
        self.q_proj = nn.Linear(config.width, config.query_width, bias=False)
        self.k_proj = nn.Linear(config.width, config.kv_width, bias=False)
        self.v_proj = nn.Linear(config.width, config.kv_width, bias=False)
        self.o_proj = nn.Linear(config.query_width, config.width, bias=False)
        self.q_norm = Norm(config.head_dim, config.norm_eps)
        self.k_norm = Norm(config.head_dim, config.norm_eps)

    def project(self, x: Tensor, context: Tensor, rotations: Rotations) -> tuple[Tensor, ...]:
        """Compute the arguments of `Attend`. If `x` has fewer slots than a block, its last stands for the rest."""
        query = self.q_norm(self._split_heads(self.q_proj(x)))
        key, value = self._keys_and_values(x)
        block_size = rotations.by_slot.cos.shape[1]
        query = _repeat_last_slot(query, block_size)
        key = _repeat_last_slot(key, block_size)
        value = _repeat_last_slot(value, block_size)
        context_key, context_value = self._keys_and_values(context)

        query = _rotate(query, rotations.by_slot)
        key = _rotate(key, rotations.by_slot)
        context_key = _rotate(context_key, rotations.by_token)
        dtype = value.dtype  # the norms gave float32, and the attention kernel needs all five in one type
        return query.to(dtype), key.to(dtype), value, context_key.to(dtype), context_value

    def _keys_and_values(self, x: Tensor) -> tuple[Tensor, Tensor]:
        key = self.k_norm(self._split_heads(self.k_proj(x)))
        value = self._split_heads(self.v_proj(x))
        return key, value

    def _split_heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, self.head_dim))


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

    def forward(self, x: Tensor, context: Tensor, rotations: Rotations, attend: Attend, is_first: bool) -> Tensor:
        """x: [blocks, slots, width]. context: [tokens, width]."""
        distinct = x
        if is_first:  # the later slots would all give the same projections
            distinct = x[:, : DISTINCT_INPUTS + self.looks_back].contiguous()
        attended = attend(*self.project(distinct, context, rotations))
        return self.finish(x, attended.flatten(-2).contiguous())

    def project(self, x: Tensor, context: Tensor, rotations: Rotations) -> tuple[Tensor, ...]:
        """Do all that comes before the attention kernel."""
        return self.self_attn.project(self.input_layernorm(x), context, rotations)

    def finish(self, x: Tensor, attended: Tensor) -> Tensor:
        """Do all that comes after the attention kernel."""
        x = x + self.self_attn.o_proj(attended)
        return x + self.mlp(self.post_attention_layernorm(x))
