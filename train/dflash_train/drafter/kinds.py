"""The kinds of drafter that `--drafter` chooses among, and the FLOPs of training one.

A new kind is one file in this folder and one entry in `settings.DRAFTER_CLASSES`. The file holds a subclass of
`model.Drafter`, which adds its own weights in `__init__` and draws them in `initialise`. They should start with no
effect, so that `--init` from a plain DFlash loses nothing. The rest of the package reaches the class in four places:

    kind        A `Kind` record of facts: its published names and config keys, its engines, its extra FLOPs.
    losses      Training: each labelled slot's loss.
    drafting    Replay: how the drafter's outputs become drafted tokens.
    own_lm_head Both: the target's LM head with any columns that the kind adds. Only DSpark has some.

Each method defaults to what DFlash does, and `model` describes the records that go in and out. To change the
layers too, pass a subclass of `Layer` to `Drafter.__init__`, as DFlash2 does with `ConvolvedLayer`. Sizes that no
other kind has go in `DrafterConfig.extras`. tests/train/drafter/toy.py is a small, complete example.
LiLiCorr is a large one, with a network of its own that drafts from a `Lattice`.
"""

import pkgutil

from dflash_train.data.batches import PackedSequence
from dflash_train.data.blocks import Blocks
from dflash_train.drafter.config import DrafterConfig
from dflash_train.drafter.layers import DISTINCT_INPUTS
from dflash_train.drafter.model import Drafter
from dflash_train.settings import DRAFTER_CLASSES

DRAFTERS: dict[str, type[Drafter]] = {name: pkgutil.resolve_name(path) for name, path in DRAFTER_CLASSES.items()}


def sequence_flops(sequence: PackedSequence, config: DrafterConfig) -> float:
    """Count the FLOPs of a packed sequence's forward and backward passes, as model FLOPs utilisation (MFU) does.

    Padding, decoding and the optimiser are left out. A weight costs 2 FLOPs for each vector that goes through it, and
    2 more for each of its two gradients that is needed: the weight's own, and its input's.
    """
    tokens, blocks, labelled = len(sequence.blocks.positions), len(sequence.blocks.anchors), len(sequence.labels)
    vocab_size = config.vocab_size if sequence.vocabulary is None else len(sequence.vocabulary)
    fc = 4 * tokens * len(config.layers) * config.width**2  # the states need no gradient

    # One side of each of a layer's weights is the hidden size, so the other sides add up.
    projections = config.q_size + 2 * config.kv_size
    by_slot = projections + config.q_size + 3 * config.intermediate_size  # with `o_proj` and the MLP
    distinct_slots = DISTINCT_INPUTS  # that the first layer projects
    if config.has_convolutions:
        by_slot += 4 * config.conv_kernel_size * config.width // config.conv_group_size  # a layer has four
        distinct_slots += config.conv_kernel_size - 1
    one_layer = blocks * config.block_size * by_slot + tokens * 2 * config.kv_size
    repeated_slots = blocks * max(0, config.block_size - distinct_slots)
    layers = 6 * config.width * (len(config.windows) * one_layer - repeated_slots * projections)

    # The LM head is frozen, and the exact teacher goes through it too.
    lm_head = (6 if "final_hidden" in sequence.teacher else 4) * labelled * vocab_size * config.width
    extra = DRAFTERS[config.drafter].kind.extra_flops(config, blocks, labelled, vocab_size)
    return fc + layers + attention_flops(sequence.blocks, config) + lm_head + extra


def attention_flops(blocks: Blocks, config: DrafterConfig) -> float:
    """Count the FLOPs of all layers' attention, for the pairs of a query and a key that it sees."""
    pairs = 0
    for pattern in config.attention_patterns:
        context_lengths = (blocks.anchors[:, None] - blocks.first_context(pattern.window)).clamp(min=0)
        pairs += int(context_lengths.sum())
        pairs += len(blocks.anchors) * int(blocks.sees_slot(pattern).sum())
    return 12 * pairs * config.q_size  # two matmuls, for the scores and the values, with both gradients
