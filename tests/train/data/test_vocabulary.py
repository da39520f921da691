"""`--train-vocab`, against the whole head."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from dflash_shared.target_head import LMHead
from dflash_train.data.batches import Batches
from dflash_train.data.vocabulary import draw_sample
from dflash_train.loss.distances import Objective, Slots
from dflash_train.loss.losses import HeadLoss
from dflash_train.training.step import Trainer
from support.helpers import SMALL_DRAFTER, resolved, train

VOCAB, SLOTS, TOP_K = 400, 12, 6


def case(seed):
    """Counts that follow Zipf's law with a third of the tokens unseen, a head, its inputs, labels and a teacher."""
    torch.manual_seed(seed)
    counts = (3000 / torch.arange(1, VOCAB + 1)).long() * (torch.arange(VOCAB) < 270)
    head = LMHead(torch.randn(VOCAB, 8) / 4, (counts + 0.5).log() / 2, cap=None if seed % 2 else 5.0)
    p = torch.randn(SLOTS, VOCAB).mul(3).softmax(1)
    top = p.topk(TOP_K)
    logprobs = torch.cat([top.values, 1 - top.values.sum(1, keepdim=True)], 1).log()
    teacher = {"teacher_ids": top.indices.int(), "teacher_logprobs": logprobs}
    return counts, head, torch.randn(SLOTS, 8, requires_grad=True), torch.randint(VOCAB, (SLOTS,)), teacher


@pytest.mark.parametrize("seed", range(2))
def test_the_sampled_denominator_is_unbiased_where_an_uncorrected_one_is_not(seed):
    counts, head, hidden, labels, _ = case(seed)
    masses, generator = head(hidden.detach()).exp(), np.random.default_rng(seed)
    samples = [draw_sample(labels, {}, counts, 100, generator) for _ in range(1500)]
    corrected = torch.stack([masses[:, each.vocabulary] @ each.multiplicity for each in samples]).mean(0)
    uncorrected = torch.stack([masses[:, each.vocabulary].sum(1) for each in samples]).mean(0)
    torch.testing.assert_close(corrected, masses.sum(1), rtol=0.02, atol=0)
    assert (uncorrected < 0.6 * masses.sum(1)).all()


@pytest.mark.parametrize("size", [30, 150], ids=["some of the teacher's tokens", "all of them"])
@pytest.mark.parametrize("seed", range(4))
def test_the_loss_and_gradient_on_a_sample_equal_autograds(size, seed):
    counts, head, hidden, labels, teacher = case(seed)
    sample = draw_sample(labels, teacher, counts, size, np.random.default_rng(seed))
    assert len(sample.vocabulary.unique()) == size and torch.equal(sample.vocabulary[sample.labels], labels)
    slots = Slots(hidden, sample.labels, sample.teacher, Objective(ce_share=0.25), sample.multiplicity)
    got = HeadLoss()(slots, head.restricted_to(sample.vocabulary)).loss

    weights = torch.zeros(VOCAB).index_copy(0, sample.vocabulary, sample.multiplicity)
    masses = head(hidden).double().exp() * weights
    q, expected = masses / masses.sum(1, keepdim=True), []
    kept = sample.vocabulary[sample.teacher["teacher_ids"]] == teacher["teacher_ids"]
    kept &= sample.multiplicity[sample.teacher["teacher_ids"]] > 0
    assert kept.all() == (size == 150)
    for slot in range(SLOTS):
        named = teacher["teacher_logprobs"][slot, :-1][kept[slot]].double().exp()
        own = q[slot, teacher["teacher_ids"][slot][kept[slot]]]
        p_buckets, q_buckets = (torch.cat([each, 1 - each.sum()[None]]) for each in (named, own))
        expected.append(0.75 * (p_buckets * (p_buckets / q_buckets).log()).sum() - 0.25 * q[slot, labels[slot]].log())
    close = {"rtol": 1e-4, "atol": 1e-4, "check_dtype": False}
    torch.testing.assert_close(got, torch.stack(expected), **close)
    torch.testing.assert_close(*(torch.autograd.grad(sum(each), hidden)[0] for each in (got, expected)), **close)


@pytest.mark.parametrize("loss", ["ce", "kl"])
def test_every_rows_sample_has_one_size_and_its_loss_is_near_the_full_softmaxs(own_answers, loss):
    settings = resolved(own_answers, loss=loss, train_vocab=140)
    sampled, whole = (Batches(own_answers, settings.model_copy(update={"train_vocab": n})) for n in (140, 0))
    trainer, rows = Trainer(own_answers, settings, torch.device("cpu")), [sampled(step)[0] for step in range(1, 21)]
    assert {len(row.vocabulary) for row in rows} == {140} and not torch.equal(rows[0].vocabulary, rows[1].vocabulary)

    def total(rows):
        return sum(trainer.forward(1, row).loss.sum().item() for row in rows)

    expected = total(whole(step)[0] for step in range(1, 21))
    error = abs(total(rows) - expected)
    assert error < 0.03 * expected
    assert loss == "kl" or error < 0.2 * abs(total(replace(row, multiplicity=None) for row in rows) - expected)


def notes_of(**flags):
    return train.notes("run", **SMALL_DRAFTER | flags)


def test_a_sample_too_small_for_the_labels_is_raised_with_a_note(store, tmp_path):
    assert "so 129 tokens are used" in notes_of(store=store.path, out=tmp_path, steps=1, train_vocab=20)
    assert len(Batches(store, resolved(store, train_vocab=20))(1)[0].vocabulary) == 129


@pytest.mark.parametrize(("width", "vocab_size", "size"), [(576, 49152, 4096), (5120, 248320, 32768), (5120, 32000, 0)])
def test_every_target_with_a_large_vocabulary_gets_a_sample(store, monkeypatch, width, vocab_size, size):
    larger = {"width": width, "vocab_size": vocab_size}
    monkeypatch.setattr(store.manifest, "target", store.manifest.target.model_copy(update=larger))
    assert resolved(store).train_vocab == size
