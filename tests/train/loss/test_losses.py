"""The chunked loss and its hand-written gradient, against autograd on full logits."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from dflash_shared.target_head import LMHead
from dflash_train.loss.distances import Objective, Slots
from dflash_train.loss.losses import HeadLoss

SLOTS = 30
VOCAB = 50
WIDTH = 16

assert_close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4, check_dtype=False)


def probabilities(head, hidden):
    logits = (hidden.double() @ head.weight.double().T + head.bias) * head.scale
    if head.cap:
        logits = head.cap * torch.tanh(logits / head.cap)
    return logits.softmax(1)


def in_buckets(distribution, ids):
    """The probabilities of those ids, and then that of all others together."""
    tail = distribution.scatter(1, ids, 0).sum(1, keepdim=True)
    return torch.cat([distribution.gather(1, ids), tail], 1)


def kl(p, q):
    return (p * (p / q).log()).sum(1)


def tv(p, q):
    return (p - q).abs().sum(1) / 2


@pytest.mark.parametrize(
    ("teacher_kind", "distance"), [(None, kl), ("top-k", kl), ("exact", kl), ("top-k", tv), ("exact", tv)]
)
@pytest.mark.parametrize(("scale", "cap", "spread", "ce_share"), [(1, None, 1, 0), (0.5, 4, 1, 0.3), (1, None, 6, 0)])
def test_loss_and_gradient_equal_autograd_on_full_logits(
    teacher_kind, distance, scale, cap, spread, ce_share, monkeypatch
):
    torch.manual_seed(0)
    monkeypatch.setattr(LMHead, "chunk_tokens", 7)
    head = LMHead(torch.randn(VOCAB, WIDTH), torch.randn(VOCAB), scale, cap)
    hidden = (torch.randn(SLOTS, WIDTH) * spread).requires_grad_()
    final_hidden = torch.randn(SLOTS, WIDTH)
    q = probabilities(head, hidden)
    p = probabilities(head, final_hidden)
    labels = torch.randint(VOCAB, (SLOTS,))
    labels[::3] = q.argmax(1)[::3]  # random labels alone would hardly ever be correct
    label_probability = q[range(SLOTS), labels]
    cross_entropy = F.nll_loss(q.log(), labels, reduction="none")

    if teacher_kind == "exact":
        teacher = {"final_hidden": final_hidden}
        expected = distance(p, q)
        expected_overlap = 1 - tv(p, q)
    elif teacher_kind == "top-k":
        ids = p.topk(5).indices
        teacher = {"teacher_ids": ids, "teacher_logprobs": in_buckets(p, ids).log()}
        expected = distance(in_buckets(p, ids), in_buckets(q, ids))
        expected_overlap = 1 - tv(in_buckets(p, ids), in_buckets(q, ids))
    else:
        teacher = {}
        expected = cross_entropy
        expected_overlap = label_probability
    expected = (1 - ce_share) * expected + ce_share * cross_entropy

    objective = Objective(tv=distance is tv, ce_share=ce_share, overlap=True, candidates=3)
    got = HeadLoss()(Slots(hidden, labels, teacher, objective), head)

    assert_close(got.loss, expected)
    weights = torch.rand(SLOTS)
    assert_close(torch.autograd.grad(got.loss, hidden, weights), torch.autograd.grad(expected, hidden, weights))
    assert_close(got.label_probability, label_probability.detach())
    assert torch.equal(got.correct, q.argmax(1) == labels)
    assert_close(q.gather(1, got.candidates), q.topk(3).values)
    assert_close(got.overlap, expected_overlap.detach())


def test_logits_exist_a_chunk_at_a_time_and_are_not_kept_for_the_backward_pass(monkeypatch):
    chunk_sizes = []
    saved_shapes = []
    rounded_logits = LMHead.rounded_logits

    def counted_logits(head, hidden):
        chunk_sizes.append(len(hidden))
        return rounded_logits(head, hidden)

    def on_save(tensor):
        saved_shapes.append(tensor.shape)
        return tensor

    monkeypatch.setattr(LMHead, "chunk_tokens", 8)
    monkeypatch.setattr(LMHead, "rounded_logits", counted_logits)
    slots = Slots(torch.randn(30, 4, requires_grad=True), torch.zeros(30).long(), {})
    with torch.autograd.graph.saved_tensors_hooks(on_save, lambda tensor: tensor):
        HeadLoss()(slots, LMHead(torch.randn(999, 4)))
    assert sum(chunk_sizes) == 30
    assert max(chunk_sizes) <= 8
    assert saved_shapes == [(30, 4)]
