import numpy as np
import pytest
import torch

from dflash_train.data.blocks import anchor_candidates, make_blocks
from dflash_train.evaluation.matching import match_document
from dflash_train.evaluation.replay import VerifyingPass, counts, walk
from dflash_train.evaluation.scores import DocumentScore, summarise
from dflash_train.weights.loading import load_drafter


def test_the_walk_takes_matches_and_a_bonus_but_no_more_than_the_span_has_left():
    mask = torch.tensor([0, 1, 1, 1, 1, 1, 1, 1, 0, 1, 0, 1, 1]).bool()
    steps = list(walk(mask, [0, 2, 3, 3, 0, 2, 1, 0, 0, 0, 0, 0, 0]))
    assert [(step.anchor, step.produced) for step in steps] == [(1, 3), (4, 1), (5, 2), (11, 1)]


def score(steps, ranks, conversation=0):
    origin = {"source": "", "source_name": "", "conversation": conversation}
    return DocumentScore(**origin, tree_steps={}, loss=1.0, **counts(steps, ranks))


def test_a_position_counts_only_the_steps_that_have_a_token_there():
    walks = (
        [VerifyingPass(0, 2, 4), VerifyingPass(3, 1, 1)],
        [VerifyingPass(0, 0, 3), VerifyingPass(1, 0, 2), VerifyingPass(2, 0, 1)],
    )
    ranks = np.array([[0, 1, 7, -1, -1], [0, 0, -1, -1, -1]])
    result = summarise([score(steps, ranks, n) for n, steps in enumerate(walks)])
    assert (result["acceptance_length"], result["steps"], result["tokens"]) == (7 / 5, 5, 7)
    assert result["by_position"] == pytest.approx([2 / 5, 1 / 3, 0, 0, None])
    assert [result["top_k_accuracy"][k][:4] for k in (1, 2, 8)] == [[1, 0.5, 0, None], [1, 1, 0, None], [1, 1, 1, None]]


def scores_of(tokens, steps, conversations):
    blank = score([], np.array([[0]]))
    columns = zip(tokens.tolist(), steps.tolist(), conversations.tolist(), strict=True)
    return [blank.model_copy(update={"tokens": t, "steps": s, "conversation": c}) for t, s, c in columns]


def test_the_interval_covers_the_true_length_about_95_times_in_100():
    generator, covered = np.random.default_rng(0), 0
    for _ in range(300):
        steps = generator.integers(10, 80, size=80)
        tokens = steps + generator.poisson(steps * generator.uniform(0, 2, size=80))  # documents differ in ease
        low, high = summarise(scores_of(tokens, steps, np.arange(80)))["interval"]
        covered += low <= 2 <= high
    assert 0.91 <= covered / 300 <= 0.98


@pytest.mark.parametrize(("conversations", "size_spread"), [(8, 0), (8, 1), (30, 1)])
@pytest.mark.slow
def test_it_does_so_too_when_conversations_of_many_documents_differ_in_ease(conversations, size_spread):
    generator, covered, trials = np.random.default_rng(0), np.zeros(2), 1000
    for _ in range(trials):
        sizes = np.ceil(8 * generator.lognormal(0, size_spread, conversations)).astype(int)
        owners = np.repeat(np.arange(conversations), sizes)
        steps = generator.integers(10, 80, size=len(owners))
        ease = generator.uniform(0, 1, conversations)[owners] + generator.uniform(0, 1, len(owners))
        tokens = steps + generator.poisson(steps * ease)
        for way, ids in enumerate([owners, np.arange(len(owners))]):
            low, high = summarise(scores_of(tokens, steps, ids))["interval"]
            covered[way] += low <= 2 <= high
    by_conversation, by_document = covered / trials
    print(f"coverage by conversation {by_conversation:.1%}, by document {by_document:.1%}")
    assert 0.92 <= by_conversation <= 0.98 and by_document < 0.75


def test_an_interval_does_not_reach_below_plain_decoding():
    low, high = summarise(scores_of(np.array([10, 10, 30]), np.array([10, 10, 10]), np.arange(3)))["interval"]
    assert low == 1 < 5 / 3 < high


def test_screening_by_a_few_tokens_changes_no_match(own_answers, learned, monkeypatch):
    drafter = load_drafter(learned).drafter
    embedding, head = own_answers.embedding_and_lm_head(torch.device("cpu"), torch.float32)
    monkeypatch.setattr("dflash_train.evaluation.matching._RIVALS", 16)
    total = 0
    for document in own_answers.documents("val"):
        anchors = anchor_candidates(document.loss_mask)
        blocks = make_blocks([document], [anchors], 4)
        correct = (head(drafter(document.hidden, blocks, embedding)).argmax(-1) == blocks.tokens) & blocks.labelled
        matched = torch.tensor(match_document(drafter, document, document.hidden, embedding, head).chain)
        assert torch.equal(matched[anchors], correct[:, 1:].cumprod(1).sum(1))
        total += matched.sum()
    assert total > 20
