"""A row's forward pass: stored states in, each slot's loss and weight out."""

from dataclasses import dataclass

from torch import Tensor

from dflash_shared.target_head import Embedding, Head
from dflash_train.data.batches import PackedRow
from dflash_train.data.states import StateDecoder
from dflash_train.drafter.attention import Attention
from dflash_train.drafter.model import Drafter
from dflash_train.loss.losses import HeadLoss, Objective, Slots
from dflash_train.loss.weighting import slot_weights
from dflash_train.runtime.precision import autocast
from dflash_train.settings import ResolvedSettings


@dataclass(frozen=True)
class RowResult:
    """All `[blocks, slots]`, and zero where a slot has no label."""

    loss: Tensor
    weight: Tensor
    correct: Tensor


@dataclass
class ForwardPass:
    settings: ResolvedSettings
    decoder: StateDecoder
    drafter: Drafter
    attention: Attention
    embedding: Embedding
    head: Head  # in the type of the products, on the drafter's device
    head_loss: HeadLoss
    pads_rows: bool  # to one shape, so that nothing is compiled twice

    def __call__(self, step: int, row: PackedRow) -> RowResult:
        row = row.to(self.head.weight.device)
        hidden = self._hidden(step, row)
        labelled = row.blocks.labelled

        def by_block(values: Tensor) -> Tensor:
            return values.new_zeros(labelled.numel()).index_copy(0, row.slots, values).view_as(labelled)

        def weigh(label_probability: Tensor) -> Tensor:
            return slot_weights(labelled, by_block(label_probability), self.settings).flatten()[row.slots]

        objective = Objective(self.settings.loss == "tv", self.settings.ce_share)
        slots = Slots(hidden, row.labels, row.teacher, objective, row.multiplicity)
        previous = row.blocks.tokens.flatten()[row.slots - 1]
        head = self.head if row.vocabulary is None else self.head.restricted_to(row.vocabulary)
        found = self.drafter.losses(slots, previous, head, self.head_loss, weigh)
        return RowResult(by_block(found.loss), by_block(weigh(found.label_probability)), by_block(found.correct))

    def _hidden(self, step: int, row: PackedRow) -> Tensor:
        """The drafter's output at the labelled slots: `[slots, width]`."""
        settings, blocks = self.settings, row.blocks
        if self.pads_rows:
            blocks = blocks.padded(settings.token_budget, settings.max_anchors)
        with autocast(self.head.weight.device, self.head.weight.dtype):
            states = self.decoder.noised(row.documents, step, settings, len(blocks.positions))
            hidden = self.drafter(states, blocks, self.embedding, self.attention)
        return hidden.flatten(0, 1).index_select(0, row.slots)
