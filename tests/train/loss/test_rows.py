"""The loss of real rows, through the trainer."""

import pytest
import torch

from dflash_train.data.batches import Batches, make_sequence, teacher_arrays
from dflash_train.data.blocks import anchor_candidates
from dflash_train.training.step import Trainer
from support.helpers import resolved

CPU = torch.device("cpu")
NOISY_STEP = 9


def four_documents(store, settings):
    return [store.read("train", index, settings.layers, teacher_arrays(settings)) for index in range(4)]


@pytest.mark.parametrize(
    "changes", [{"loss": "ce"}, {"weighting": "streak", "sliding_layers": 1, "sliding_window": 5}, {"teacher": "exact"}]
)
def test_a_packed_row_gives_the_losses_of_its_documents_taken_singly(store, changes):
    settings = resolved(store, **changes)
    trainer = Trainer(store, settings, CPU)
    documents = four_documents(store, settings)
    anchors = [anchor_candidates(document.loss_mask)[::2] for document in documents]
    anchors[2] = anchors[2][:0]  # one document gets no block
    packed = trainer.forward(NOISY_STEP, make_sequence(documents, anchors, settings))
    singly = [trainer.forward(NOISY_STEP, make_sequence([documents[n]], [anchors[n]], settings)) for n in (0, 1, 3)]
    torch.testing.assert_close(packed.loss, torch.cat([result.loss for result in singly]))
    torch.testing.assert_close(packed.weight, torch.cat([result.weight for result in singly]))


def test_a_step_is_the_same_however_its_documents_fall_into_rows(store):
    settings = resolved(store, weighting="streak")
    documents = four_documents(store, settings)
    anchors = [anchor_candidates(document.loss_mask) for document in documents]

    def step_with_rows(*parts):
        rows = [make_sequence(documents[part], anchors[part], settings) for part in parts]
        return Trainer(store, settings, CPU).step(NOISY_STEP, rows)

    one = step_with_rows(slice(4))
    two = step_with_rows(slice(1), slice(1, 4))
    assert (one.loss, one.grad_norm) == pytest.approx((two.loss, two.grad_norm), rel=1e-5)


def test_the_teacher_of_a_slot_is_the_one_that_chose_its_label(own_answers):
    (row,) = Batches(own_answers, resolved(own_answers))(1)
    assert len(row.documents) > 1
    assert row.teacher["teacher_ids"][:, 0].tolist() == row.blocks.tokens[row.blocks.labelled].tolist()


def test_bfloat16_products_give_nearly_the_same_step(store):
    def first_step(precision):
        settings = resolved(store, precision=precision, optimizer="muon")
        return Trainer(store, settings, CPU).step(1, Batches(store, settings)(1))

    exact = first_step("float32")
    rounded = first_step("bfloat16")
    assert exact.loss != rounded.loss
    assert (rounded.loss, rounded.grad_norm) == pytest.approx((exact.loss, exact.grad_norm), rel=0.02)
