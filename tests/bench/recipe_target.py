"""The recipe's target and data, as shapes: for the trace of extraction, and for its benchmark."""

import numpy as np
import torch
import transformers

BFLOAT16_RATE = 700e12  # an H100's FLOPs a second
SHARD_TOKENS = 65_536
QWEN3_6_27B = {
    "vocab_size": 248_320,
    "hidden_size": 5120,
    "intermediate_size": 17_408,
    "num_hidden_layers": 64,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}


def recipe_config(**changes):
    return transformers.Qwen3_5TextConfig(**QWEN3_6_27B | changes)


def recipe_lengths(count):
    """For each shard, its documents' lengths: log-normal, about 1,800 tokens on average, and at most 8,192."""
    generator = np.random.default_rng(0)
    filled = [[]]
    while len(filled) <= count:
        length = int(np.clip(generator.lognormal(7.2, 0.8), 16, 8192))
        if sum(filled[-1]) + length > SHARD_TOKENS:
            filled.append([])
        filled[-1].append(length)
    return filled[:count]


def supervised(length):
    """A loss mask: the last 60% of a document."""
    return torch.arange(length) >= 0.4 * length


def layer_flops(config):
    """Count the FLOPs of one token's products with the layers' weights. The ideal time counts these alone."""
    with torch.device("meta"):
        layers = transformers.AutoModelForCausalLM.from_config(config).model.layers
    return 2 * sum(weight.numel() for weight in layers.parameters())
