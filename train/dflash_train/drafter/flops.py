"""The arithmetic that a row needs, which is what model FLOPs utilisation (MFU) counts.

Padding, decoding and the optimiser are left out. A weight costs 2 FLOPs for each vector that goes through it, and
2 more for each of its two gradients that is needed.
"""

from dflash_train.data.batches import PackedRow
from dflash_train.data.blocks import Blocks
from dflash_train.drafter.config import DrafterConfig


def row_flops(row: PackedRow, config: DrafterConfig) -> float:
    """Of the forward and backward passes."""
    blocks = row.blocks
    head_rows = config.vocab_size if row.vocabulary is None else len(row.vocabulary)
    exact_teacher = "final_hidden" in row.teacher
    width = config.width
    queries = config.num_heads * config.head_dim
    keys_and_values = 2 * config.num_kv_heads * config.head_dim
    tokens = len(blocks.positions)
    slots = len(blocks.anchors) * blocks.size
    labelled = int(blocks.labelled.sum())

    fc = 4 * tokens * len(config.layers) * width * width  # the states need no gradient
    by_slot = 2 * queries + keys_and_values + 3 * config.intermediate_size
    looks_back = 0
    if config.drafter == "dflash2":
        looks_back = config.conv_kernel_size - 1
        by_slot += 4 * config.conv_kernel_size * width // config.conv_group_size
    layer = 6 * width * (slots * by_slot + tokens * keys_and_values)
    repeated = slots - len(blocks.anchors) * min(blocks.size, 2 + looks_back)  # the first layer projects these once
    layers = len(config.attention_patterns) * layer - 6 * width * repeated * (queries + keys_and_values)
    by_head_row = (6 if exact_teacher else 4) * width  # the head is frozen
    if config.drafter == "dspark":
        by_head_row += 6 * config.rank
    return fc + layers + attention_flops(blocks, config) + labelled * head_rows * by_head_row


def attention_flops(blocks: Blocks, config: DrafterConfig) -> float:
    """Of all layers, for the pairs of a query and a key that it sees."""
    pairs = 0
    for pattern in config.attention_patterns:
        context = (blocks.anchors[:, None] - blocks.first_context(pattern.window)).clamp(min=0)
        pairs += int(context.sum()) + len(blocks.anchors) * int(blocks.sees_slot(pattern).sum())
    return 12 * pairs * config.num_heads * config.head_dim
