"""A toy kind of drafter, which test_new_kind.py copies into the package.

It corrects each slot's output by what DFlash's head never sees: the token before the slot, the rest of its block, and
the target's last state before the anchor.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import nn

from dflash_train.drafter.config import Kind
from dflash_train.drafter.model import Drafter, Drafting


def size_of(config):
    return config.extras.get("size", 24)


class Toy(Drafter):
    kind = Kind(
        title="Toy",
        architecture="ToyDraftModel",
        engines=("sglang",),
        marker_key="toy_size",
        to_keys=lambda config: {"dflash_config": {"toy_size": size_of(config)}},
        from_keys=lambda keys, weights: {"extras": {"size": keys["toy_size"]}},
        drafts_trees=False,
        reads_block_outputs=True,
    )

    def __init__(self, config):
        super().__init__(config)
        self.down = nn.Linear(3 * config.width, size_of(config), bias=False)
        self.up = nn.Linear(size_of(config), config.width, bias=False)

    def initialise(self, generator, mean, std):
        super().initialise(generator, mean, std)
        nn.init.normal_(self.down.weight, std=0.1, generator=generator)
        nn.init.zeros_(self.up.weight)

    def losses(self, inputs):
        hidden = self.corrected(inputs.block_outputs).flatten(0, 1)[inputs.places]
        return inputs.head_loss(replace(inputs.slots, hidden=hidden), inputs.lm_head)

    def drafting(self, outputs, head):
        return Drafting(self.corrected(outputs))

    def corrected(self, outputs):
        hidden = outputs.hidden
        previous = F.rms_norm(outputs.embedding(outputs.previous), [self.config.width])
        block = hidden.mean(1, keepdim=True)
        last_context = self.context(outputs.states[outputs.blocks.anchors - 1])[:, None]
        features = torch.cat([previous, block.expand_as(hidden), last_context.expand_as(hidden)], -1)
        return hidden + self.up(F.silu(self.down(features)))
