import math

import pytest
import torch
import torch.nn.functional as F

from dflash_shared.target_head import Head
from dflash_train.data.batches import Batches, make_row, teacher_arrays
from dflash_train.data.blocks import anchor_candidates
from dflash_train.loss.losses import HeadLoss, Objective, Slots
from dflash_train.loss.weighting import decay_weights, streak_weights, tree_passing
from dflash_train.training.step import Trainer
from support.helpers import resolved

CPU = torch.device("cpu")


@pytest.mark.parametrize("kind", ["ce", "top-k", "exact", "top-k tv", "exact tv"])
@pytest.mark.parametrize(("scale", "cap", "spread", "share"), [(1, None, 1, 0), (0.5, 4, 1, 0.3), (1, None, 6, 0)])
def test_loss_and_gradient_equal_autograd_on_full_logits(kind, scale, cap, spread, share, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(Head, "chunk_rows", 7)
    head = Head(torch.randn(50, 16), torch.randn(50), scale, cap)
    hidden, final = (torch.randn(30, 16) * spread).requires_grad_(), torch.randn(30, 16)
    labels, weights = torch.randint(50, (30,)), torch.rand(30)

    def probabilities(x):
        logits = (x.double() @ head.weight.double().T + head.bias) * scale
        return (cap * torch.tanh(logits / cap) if cap else logits).softmax(1)

    def distance(p, q):
        return (p - q).abs().sum(1) / 2 if "tv" in kind else (p * (p / q).log()).sum(1)

    q, p = probabilities(hidden), probabilities(final)
    if kind == "ce":
        teacher, expected = {}, F.nll_loss(q.log(), labels, reduction="none")
    elif "exact" in kind:
        teacher, expected = {"final_hidden": final}, distance(p, q)
    else:
        ids = p.topk(5).indices
        p5, q5 = (torch.cat([x.gather(1, ids), x.scatter(1, ids, 0).sum(1, keepdim=True)], 1) for x in (p, q))
        teacher, expected = {"teacher_ids": ids, "teacher_logprobs": p5.log()}, distance(p5, q5)

    got = HeadLoss()(Slots(hidden, labels, teacher, Objective("tv" in kind, share, overlap=True, candidates=3)), head)
    expected = (1 - share) * expected + share * F.nll_loss(q.log(), labels, reduction="none")
    close = {"rtol": 1e-4, "atol": 1e-4, "check_dtype": False}
    torch.testing.assert_close(got.loss, expected, **close)
    gradients = [torch.autograd.grad((loss * weights).sum(), hidden)[0] for loss in (got.loss, expected)]
    torch.testing.assert_close(*gradients, **close)
    torch.testing.assert_close(got.label_probability, q[range(30), labels].detach(), **close)
    assert torch.equal(got.correct, q.argmax(1) == labels)
    torch.testing.assert_close(q.gather(1, got.candidates), q.topk(3).values, **close)
    if "exact" in kind:
        torch.testing.assert_close(got.overlap, p.minimum(q).sum(1).detach(), **close)


def test_logits_exist_a_chunk_at_a_time_and_are_not_kept_for_the_backward_pass(monkeypatch):
    rows, saved, call = [], [], Head.rounded_logits
    monkeypatch.setattr(Head, "chunk_rows", 8)
    monkeypatch.setattr(Head, "rounded_logits", lambda head, x: rows.append(len(x)) or call(head, x))
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x):
        HeadLoss()(Slots(torch.randn(30, 4, requires_grad=True), torch.zeros(30).long(), {}), Head(torch.randn(999, 4)))
    assert sum(rows) == 30 and max(rows) <= 8
    assert saved == [(30, 4)]


def test_weights_follow_their_formulas():
    labelled = torch.tensor([[False, True, True, True, False]])
    assert decay_weights(labelled, 4)[0].tolist() == pytest.approx([0, 1, math.exp(-1 / 4), math.exp(-2 / 4), 0])
    a, b, c = 0.9, 0.6, 0.75
    streak = streak_weights(labelled, torch.tensor([[0, 0.8, 0.2, 0.5, 0]]), 0.5)[0].tolist()
    assert streak == pytest.approx([0, a + a * b + a * b * c, a * b + a * b * c, a * b * c, 0])


@pytest.mark.parametrize(
    "changes", [{"loss": "ce"}, {"weighting": "streak", "sliding_layers": 1, "sliding_window": 5}, {"teacher": "exact"}]
)
def test_a_packed_row_gives_the_losses_of_its_documents_taken_singly(store, changes):
    settings = resolved(store, **changes)
    trainer = Trainer(store, settings, CPU)
    documents = [store.read("train", index, settings.layers, teacher_arrays(settings)) for index in range(4)]
    anchors = [anchor_candidates(each.loss_mask)[::2] for each in documents]
    anchors[2] = anchors[2][:0]
    packed = trainer.forward(9, make_row(documents, anchors, settings))  # a step with noise
    singly = [trainer.forward(9, make_row([documents[n]], [anchors[n]], settings)) for n in (0, 1, 3)]
    torch.testing.assert_close(packed.loss, torch.cat([each.loss for each in singly]))
    torch.testing.assert_close(packed.weight, torch.cat([each.weight for each in singly]))


def test_a_step_is_the_same_however_its_documents_fall_into_rows(store):
    settings = resolved(store, weighting="streak")
    documents = [store.read("train", index, settings.layers, teacher_arrays(settings)) for index in range(4)]
    anchors = [anchor_candidates(each.loss_mask) for each in documents]
    one, two = (
        Trainer(store, settings, CPU).step(9, [make_row(documents[part], anchors[part], settings) for part in parts])
        for parts in ([slice(4)], [slice(1), slice(1, 4)])
    )
    assert (one.loss, one.grad_norm) == pytest.approx((two.loss, two.grad_norm), rel=1e-5)


def test_the_teacher_of_a_slot_is_the_one_that_chose_its_label(own_answers):
    (row,) = Batches(own_answers, resolved(own_answers))(1)
    assert len(row.documents) > 1
    assert row.teacher["teacher_ids"][:, 0].tolist() == row.blocks.tokens[row.blocks.labelled].tolist()


def test_a_tree_of_one_passes_a_slot_as_a_chain_does_and_a_larger_one_as_often_as_draws_show():
    torch.manual_seed(0)
    labelled, q = (
        torch.tensor([[False, True, True, True]] * 3),
        torch.tensor([[0, 0.5, 0.1, 0.3], [0, 1, 1, 0.01], [0] * 4]),
    )
    torch.testing.assert_close(tree_passing(labelled, q, 1)[:, 1:], q[:, 1:])
    drawn = (torch.rand(20000, 8, 3, 3) < q[:, 1:]).cumprod(-1).amax(1).float().mean(0)
    torch.testing.assert_close(tree_passing(labelled, q, 8)[:, 1:].cumprod(1), drawn, atol=0.01, rtol=0)


def test_bfloat16_products_give_nearly_the_same_step(store):
    exact, rounded = (
        Trainer(store, settings, CPU).step(1, Batches(store, settings)(1))
        for settings in (resolved(store, precision=name, optimizer="muon") for name in ("float32", "bfloat16"))
    )
    assert exact.loss != rounded.loss
    assert (rounded.loss, rounded.grad_norm) == pytest.approx((exact.loss, exact.grad_norm), rel=0.02)
