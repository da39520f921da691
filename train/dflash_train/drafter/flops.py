"""The arithmetic that a row needs, which is what model FLOPs utilisation (MFU) counts.

Padding, decoding and the optimiser are left out. A weight costs 2 FLOPs for each vector that goes through it, and
2 more for each of its two gradients that is needed: the weight's own, and its input's.
"""

from dflash_train.data.batches import PackedRow
from dflash_train.data.blocks import Blocks
from dflash_train.drafter.config import DrafterConfig
from dflash_train.drafter.interface import RowSizes
from dflash_train.drafter.kinds import DRAFTERS
from dflash_train.drafter.layers import DISTINCT_INPUTS


def row_flops(row: PackedRow, config: DrafterConfig) -> float:
    """Count the FLOPs of a row's forward and backward passes."""
    blocks = row.blocks
    sizes = RowSizes(
        tokens=len(blocks.positions),
        blocks=len(blocks.anchors),
        slots=len(blocks.anchors) * blocks.size,
        labelled=int(blocks.labelled.sum()),
        head_rows=config.vocab_size if row.vocabulary is None else len(row.vocabulary),
    )
    fc = 4 * sizes.tokens * len(config.layers) * config.width**2  # the states need no gradient
    by_head_weight = 4  # the head is frozen
    if "final_hidden" in row.teacher:  # the exact teacher goes through it too
        by_head_weight += 2
    head = by_head_weight * sizes.labelled * sizes.head_rows * config.width
    extra = DRAFTERS[config.drafter].kind.extra_flops(config, sizes)
    return fc + _layer_flops(sizes, config) + attention_flops(blocks, config) + head + extra


def _layer_flops(sizes: RowSizes, config: DrafterConfig) -> int:
    """Count the products with all layers' weights. One side of each weight is the width, so the other sides add up."""
    keys_and_values = 2 * config.kv_width
    projections = config.query_width + keys_and_values
    by_slot = projections + config.query_width + 3 * config.intermediate_size  # with `o_proj` and the MLP
    one_layer = sizes.slots * by_slot + sizes.tokens * keys_and_values
    repeated_slots = sizes.slots - sizes.blocks * min(config.block_size, DISTINCT_INPUTS)
    saved_by_first_layer = repeated_slots * projections
    return 6 * config.width * (len(config.windows) * one_layer - saved_by_first_layer)


def attention_flops(blocks: Blocks, config: DrafterConfig) -> float:
    """Count the FLOPs of all layers' attention, for the pairs of a query and a key that it sees."""
    pairs = 0
    for pattern in config.attention_patterns:
        context_lengths = (blocks.anchors[:, None] - blocks.first_context(pattern.window)).clamp(min=0)
        pairs += int(context_lengths.sum())
        pairs += len(blocks.anchors) * int(blocks.sees_slot(pattern).sum())
    return 12 * pairs * config.query_width  # two products, for the scores and the values, with both gradients
