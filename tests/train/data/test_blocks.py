"""Where blocks start, and which of their slots have labels."""

import torch

from dflash_train.data.blocks import anchor_candidates, make_blocks, sample_anchors
from support.helpers import document

DOCUMENTS = [document([0] * 4 + [1] * 14, 1), document([1] * 9 + [0] * 3 + [1] * 8, 2), document([0, 1, 1, 1], 3)]


def test_labels_stop_at_the_first_unsupervised_token_or_the_documents_end():
    first, second = document([0, 1, 1, 1, 0, 1, 1, 1], 1), document([1, 1, 1], 2)
    assert anchor_candidates(first.loss_mask).tolist() == [1, 2, 5, 6]
    blocks = make_blocks([first, second], [torch.tensor([1, 6]), torch.tensor([0])], 5)
    assert blocks.labelled.int().tolist() == [[0, 1, 1, 0, 0], [0, 1, 0, 0, 0], [0, 1, 1, 0, 0]]
    assert blocks.tokens[blocks.labelled].tolist() == [*first.tokens[[2, 3, 7]], *second.tokens[1:]]
    assert blocks.teacher_indices.tolist() == [1, 2, 6, 8, 9]
    assert blocks.slot_positions[:, 0].tolist() == [1, 6, 0]


def test_anchors_are_a_uniform_sample_of_the_rows_candidates():
    counts = [torch.zeros(len(each.tokens)) for each in DOCUMENTS]
    for step in range(1000):
        anchors = sample_anchors(DOCUMENTS, 10, seed=0, step=step)
        assert sum(map(len, anchors)) == 10
        for count, own in zip(counts, anchors, strict=True):
            count[own] += 1
    for count, each in zip(counts, DOCUMENTS, strict=True):
        assert count.nonzero()[:, 0].tolist() == anchor_candidates(each.loss_mask).tolist()
        assert (count[count > 0] / 1000 - 10 / 30).abs().max() < 0.06
    assert sum(map(len, sample_anchors(DOCUMENTS, 512, seed=0, step=1))) == 30
