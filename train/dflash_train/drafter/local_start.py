"""`--local-start`: first weights with which heads attend to the last few positions.

What a slot most needs is its anchor and the states just before that. With random weights it attends to the whole
document about evenly, and spends much of a short run on finding them. docs/study.md has what the local start gains.

RoPE makes a score depend on distance. If all keys are one vector, and a query is that vector turned back by d
positions, the score is highest for the key that is d positions back. The layers have no biases to hold such constant
vectors, so they are read from a direction that all the inputs share. Only the values of weights change, and the
drafter is served like any other.

A wide layer's random output drowns that direction, so in a wide drafter only the first layer begins this way.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash_shared.target_head import Embedding
from dflash_train.drafter.config import DrafterConfig
from dflash_train.drafter.layers import rotate, rotation
from dflash_train.drafter.model import INITIAL_STD, Drafter

_PATTERN_STD = 3 * INITIAL_STD  # so the constant part of a query or key outweighs its random part
_CONTEXT_SHARE = 0.5  # the length of a context vector's constant part, over that of its random part
_SLOWEST_TURN = 0.03  # radians a position; a slower pair of channels cannot tell near from far


@torch.no_grad()
def add_local_attention(drafter: Drafter, embedding: Embedding, mean: Tensor) -> None:
    """Add the constant queries and keys to the random weights of a drafter on the CPU.

    mean: [layers, width], that of the states.
    """
    config = drafter.config
    direction = _shared_direction(embedding, config.mask_token_id).cpu()
    _add_to_every_context_vector(drafter, direction, mean)

    key = _key(config)
    # The heads look back from one position to a little over a block, so that the last slot reaches the context too.
    distances = torch.linspace(1, config.block_size + 1, config.num_heads).round()
    queries = rotate(key, rotation(-distances, config))
    keys = key.repeat(config.num_kv_heads)
    for layer in drafter.typed_layers:
        layer.self_attn.q_proj.weight += _PATTERN_STD * torch.outer(queries.flatten(), direction)
        layer.self_attn.k_proj.weight += _PATTERN_STD * torch.outer(keys, direction)


def _shared_direction(embedding: Embedding, mask_token_id: int) -> Tensor:
    """Return a unit vector `[width]` between the mask token's embedding and the mean one, which anchors share."""
    mask_direction = F.normalize(embedding.weight[mask_token_id].float(), dim=0)
    mean_direction = F.normalize(embedding.weight.mean(0).float(), dim=0)
    return F.normalize(mask_direction + mean_direction, dim=0)


def _add_to_every_context_vector(drafter: Drafter, direction: Tensor, mean: Tensor) -> None:
    """Make `fc` turn the states' mean, which every token has, into that direction."""
    scaled_mean = (mean * drafter.input_scale).flatten()
    # Its product with a token's states is about 1. The added 1 keeps it small if the states have hardly any mean.
    mean_detector = scaled_mean / (scaled_mean.square().sum() + 1)
    random_length = INITIAL_STD * math.sqrt(drafter.fc.weight.numel())
    drafter.fc.weight += _CONTEXT_SHARE * random_length * torch.outer(direction, mean_detector)


def _key(config: DrafterConfig) -> Tensor:
    """Return `[head size]` with a root mean square of 1, and zeros in the pairs that turn slowly."""
    pairs = config.head_dim // 2
    frequencies = config.rope_theta ** -(torch.arange(pairs) / pairs)  # before YaRN, which keeps the fast ones
    first_of_pairs = (frequencies > _SLOWEST_TURN).float()
    key = F.pad(first_of_pairs, (0, pairs))
    return key / key.square().mean().sqrt()
