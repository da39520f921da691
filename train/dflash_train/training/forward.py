"""A row's forward pass: decode and noise its stored states, run the drafter, and find each slot's loss and weight."""

from dataclasses import dataclass
from functools import partial

from torch import Tensor

from dflash_shared.target_head import Embedding, Head
from dflash_train.data.batches import PackedRow
from dflash_train.data.states import StateDecoder
from dflash_train.drafter.attention import Attention
from dflash_train.drafter.interface import BlockOutputs, LossInputs
from dflash_train.drafter.model import Drafter
from dflash_train.loss.losses import HeadLoss
from dflash_train.loss.slots import Objective, Slots
from dflash_train.loss.weighting import slot_weights
from dflash_train.runtime.precision import autocast
from dflash_train.settings import ResolvedSettings


@dataclass(frozen=True)
class RowResult:
    """Each tensor is `[blocks, 1 + drafted]`, and zero where a slot has no label."""

    loss: Tensor
    weight: Tensor
    correct: Tensor


@dataclass
class ForwardPass:
    """The forward pass of training, with all that it needs besides the row."""

    settings: ResolvedSettings
    decoder: StateDecoder
    drafter: Drafter
    attention: Attention
    embedding: Embedding
    head: Head  # the drafter's `own_head`, in the type of the products and on the drafter's device
    head_loss: HeadLoss
    pads_rows: bool  # to one shape, so that nothing is compiled twice

    def __call__(self, step: int, row: PackedRow) -> RowResult:
        row = row.to(self.head.weight.device)
        outputs = self._run_drafter(step, row)
        hidden = outputs.hidden.flatten(0, 1).index_select(0, row.label_places)  # [labelled slots, width]
        whole_blocks = outputs if self.drafter.kind.reads_whole_blocks else None
        del outputs  # frees the decoded states before the loss makes its logits

        objective = Objective(
            tv=self.settings.loss in ("tv", "l1"),
            tv_scale=2.0 if self.settings.loss == "l1" else 1.0,
            ce_share=self.settings.ce_share,
        )
        inputs = LossInputs(
            slots=Slots(hidden, row.labels, row.teacher, objective, row.multiplicity),
            places=row.label_places,
            previous=row.blocks.tokens.flatten()[row.label_places - 1],
            head=self._head_for(row),
            head_loss=self.head_loss,
            weigh=partial(self._weights, row),
            settings=self.settings,
            whole_blocks=whole_blocks,
        )
        losses = self.drafter.losses(inputs)
        return RowResult(
            loss=_by_block(row, losses.loss),
            weight=_by_block(row, self._weights(row, losses.label_probability)),
            correct=_by_block(row, losses.correct),
        )

    def _run_drafter(self, step: int, row: PackedRow) -> BlockOutputs:
        blocks = row.blocks
        if self.pads_rows:
            blocks = blocks.padded(self.settings.token_budget, self.settings.max_anchors)
        with autocast(self.head.weight.device, self.head.weight.dtype):
            # The states reached the device as they were stored. Here they are decoded, and get this step's noise.
            states = self.decoder.noised(row.documents, step, self.settings, len(blocks.positions))
            hidden = self.drafter(states, blocks, self.embedding, self.attention)
        return BlockOutputs(hidden, blocks, states, self.embedding)

    def _head_for(self, row: PackedRow) -> Head:
        """Under `--train-vocab`, a row is trained against its own sample of the head."""
        if row.vocabulary is None:
            return self.head
        return self.head.restricted_to(row.vocabulary)

    def _weights(self, row: PackedRow, label_probability: Tensor) -> Tensor:
        """Return each labelled slot's weight in the loss, which may depend on the rest of its block."""
        weights = slot_weights(row.blocks.labelled, _by_block(row, label_probability), self.settings)
        return weights.flatten()[row.label_places]


def _by_block(row: PackedRow, values: Tensor) -> Tensor:
    """Spread one value for each labelled slot over `[blocks, 1 + drafted]`, with zeros at the other slots."""
    labelled = row.blocks.labelled
    return values.new_zeros(labelled.numel()).index_copy(0, row.label_places, values).view_as(labelled)
