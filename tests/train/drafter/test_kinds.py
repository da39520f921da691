"""DSpark and DFlash2, against speculators' implementation and against plain autograd."""

import json
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from dflash_shared.target_head import LMHead
from dflash_train.data.batches import Batches, make_sequence
from dflash_train.data.blocks import make_blocks
from dflash_train.drafter.model import BlockOutputs
from dflash_train.evaluation.matching import match_document
from dflash_train.run.resolve import resolve
from dflash_train.settings import TrainSettings
from dflash_train.training.step import Trainer
from dflash_train.weights.loading import load_drafter
from support.helpers import SMALL_DRAFTER, resolved, train
from support.outside_models import assert_same_gradients, called, shaken, speculator

pytestmark = pytest.mark.usefixtures("no_estimate")

CPU = torch.device("cpu")
VARIANTS = {
    "dspark": ("dspark", {"markov_rank": 8}),
    "dspark-after-anchor": ("dspark", {"markov_rank": 8, "sample_from_anchor": False}),
    "dflash2": ("dflash2", {"selector_rank": 8, "conv_group_size": 8, "conv_kernel_size": 3, "sliding": True}),
    "dflash2-from-anchor": ("dflash2", {"selector_rank": 8, "sample_from_anchor": True}),
}
each_variant = pytest.mark.parametrize(("kind", "options"), VARIANTS.values(), ids=VARIANTS)


def greedy_document(store):
    """Its labels are the teacher's likeliest tokens, which is what speculators takes for labels."""
    document = store.documents("val")[0]
    _, head = store.embedding_and_lm_head(CPU, torch.float32)
    final = torch.randn(document.final_hidden.shape, generator=torch.Generator().manual_seed(0))
    tokens = head(final).argmax(1).roll(1)
    return replace(document, tokens=tokens, final_hidden=final, loss_mask=torch.ones_like(document.loss_mask))


@each_variant
@pytest.mark.parametrize("loss", ["kl", "mixed"])
def test_the_loss_and_its_gradients_equal_speculators(store, kind, options, loss, tmp_path, monkeypatch):
    monkeypatch.setattr(LMHead, "chunk_tokens", 9)
    theirs = speculator(kind, store, tmp_path, **options)
    start = load_drafter(tmp_path).drafter
    own = {"loss": "tv", "ce_share": 0.1} if loss == "mixed" else {}
    their_recipe = {"teacher": "exact", "weighting": "decay", "gamma": 2.5, "noise_start": 0, "strict_selector": False}
    asked = TrainSettings(store=store.path, out="-", **their_recipe, **own)
    settings = resolve(asked, store, start.config)
    trainer, document = Trainer(store, settings, CPU, start=start), greedy_document(store)
    anchors = torch.arange(1, len(document.tokens) - 5)
    row = make_sequence([document], [anchors], settings)
    result = trainer.forward(1, row)
    ours = (result.loss * result.weight).sum() / len(
        row.label_indices
    )  # it divides by the slots, and we by their weights
    expected = called(theirs, document, anchors, '{"ce": 0.1, "tv": 0.9}' if own else "kl_div", gamma=2.5)[1]
    assert ours.item() == pytest.approx(expected.item(), rel=1e-4)
    (ours + expected).backward()
    assert_same_gradients(trainer.drafter, theirs, tolerance=1e-3)


def drafted_by(theirs, document, anchor):
    """Each slot's logits before any choice among candidates, and its token. It sees the token that was drafted."""
    hidden, logits, *_ = called(theirs._backbone_forward, document, torch.tensor([anchor]))
    token = document.tokens[anchor][None]
    for slot in range(0 if theirs.config.sample_from_anchor else 1, 4):
        own, state = logits[:, slot], hidden[:, slot]
        if hasattr(theirs, "markov_head"):
            own = own + theirs.markov_head.block_bias(prev_token_ids=token, hidden_states=state)
            token = own.argmax(1)
        else:
            candidates, scores = theirs.candidate_selector.select(own, state, token)
            token = candidates[0, scores.argmax(1)]
        yield own, token


@each_variant
@torch.no_grad()
def test_logits_and_drafted_tokens_equal_speculators_and_replay_follows_them(store, kind, options, tmp_path):
    theirs = speculator(kind, store, tmp_path, **options)
    ours = load_drafter(tmp_path).drafter
    document = greedy_document(store)
    embedding, head = store.embedding_and_lm_head(CPU, torch.float32)
    head = ours.own_lm_head(head)
    for anchor in range(1, len(document.tokens) - 5, 3):
        blocks = make_blocks([document], [torch.tensor([anchor])], 4, ours.config.sample_from_anchor)
        their_logits, their_tokens = zip(*drafted_by(theirs, document, anchor), strict=True)
        tokens = [document.tokens[anchor][None], *their_tokens]
        hidden = ours(document.hidden, blocks, embedding)
        as_drafted = replace(blocks, tokens=torch.stack(tokens, 1))
        drafting = ours.drafting(BlockOutputs(hidden, as_drafted, document.hidden, embedding), head)
        for slot, expected in enumerate(their_logits, 1):
            logits = head(drafting.head_input[:, slot])
            torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)
            assert drafting.choose(logits, torch.tensor([0]), slot) == tokens[slot]
        # An answer that goes as drafted for some tokens, and then does not.
        agreed, answer = anchor % len(tokens), document.tokens.clone()
        answer[anchor : anchor + len(tokens)] = torch.cat(tokens)
        answer[anchor + agreed + 1] ^= 1
        matches = match_document(ours, replace(document, tokens=answer), document.hidden, embedding, head)
        assert matches.chain[anchor] == agreed


@pytest.mark.parametrize("chunk_tokens", [8, 1000])
def test_dsparks_table_gets_its_gradient_under_streak_weights_and_a_narrowed_capped_head(
    store, chunk_tokens, monkeypatch
):
    monkeypatch.setattr(LMHead, "chunk_tokens", chunk_tokens)
    settings = resolved(store, drafter="dspark", loss="ce", weighting="streak", noise_start=0, train_vocab=150)
    trainer = Trainer(store, settings, CPU)
    drafter = shaken(trainer.drafter)
    trainer.forward.lm_head = replace(trainer.lm_head, scale=0.5, cap=3.0)
    (row,) = Batches(store, settings)(1)
    labelled = row.blocks.labelled
    result = trainer.forward(1, row)

    w2 = drafter.markov_head.markov_w2.weight
    _, target_head = store.embedding_and_lm_head(CPU, torch.float32)
    hidden = drafter(torch.cat([each.hidden for each in row.documents]), row.blocks, trainer.embedding)[labelled]
    previous = row.blocks.tokens.roll(1, 1)[labelled]
    logits = hidden @ target_head.weight.T + drafter.markov_head.markov_w1(previous) @ w2.T
    logits = 3 * torch.tanh(0.5 * logits[:, row.vocabulary] / 3) + row.multiplicity.log()
    plain_loss = F.cross_entropy(logits, row.labels, reduction="none")

    (ours,) = torch.autograd.grad(result.loss[labelled] @ result.weight[labelled], w2)
    (expected,) = torch.autograd.grad(plain_loss @ result.weight[labelled], w2)
    assert expected.abs().max() > 0.01
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)


def test_a_strict_selector_learns_only_where_the_label_is_a_candidate(store):
    losses = {}
    for strict in (False, True):
        settings = resolved(store, drafter="dflash2", loss="ce", noise_start=0, strict_selector=strict)
        trainer = Trainer(store, settings, CPU)
        drafter = shaken(trainer.drafter)
        (row,) = Batches(store, settings)(1)
        losses[strict] = trainer.forward(1, row).loss[row.blocks.labelled]

    hidden = drafter(torch.cat([each.hidden for each in row.documents]), row.blocks, trainer.embedding)
    logits = trainer.lm_head(hidden[row.blocks.labelled])
    is_candidate = (logits.topk(16).indices == row.labels[:, None]).any(1)
    without_selector = F.cross_entropy(logits, row.labels, reduction="none")
    assert 0 < is_candidate.sum() < len(is_candidate)
    assert (losses[False] > without_selector).all()
    torch.testing.assert_close(losses[True], torch.where(is_candidate, losses[False], without_selector))


@pytest.mark.parametrize("kind", ["dspark", "dflash2", "lilicorr", "dspine"])
@pytest.mark.slow
def test_a_successor_starts_as_the_plain_drafter_that_it_is_given_and_exports_whole(
    own_answers, learned, kind, tmp_path
):
    def judged(drafter):
        return train.json("eval", drafter, store=own_answers.path)["acceptance_length"]

    flags = {"store": own_answers.path, "init": learned, "drafter": kind, "max_anchors": 32, "token_budget": 256}
    flags["eval_every"] = 0
    plain = judged(learned)
    train("run", out=tmp_path / "still", steps=1, lr=1e-12, **flags)
    assert judged(tmp_path / "still") == plain

    steps = 200 if kind == "dspine" else 60  # its layers must first learn to guess in the transfer space
    train("run", out=tmp_path / "r", steps=steps, lr=3e-3, loss="ce", train_vocab=200, **flags)
    train("export", tmp_path / "r", out=tmp_path / "d")
    exported = judged(tmp_path / "d")
    assert exported == pytest.approx(judged(tmp_path / "r"), rel=0.02)
    assert exported > plain

    if kind == "lilicorr":
        with_tree = train.json("eval", tmp_path / "d", store=own_answers.path, tree_budget=16)
        assert with_tree["tree_acceptance_length"] > exported
    else:
        assert "independent slots" in train.refusal("eval", tmp_path / "d", store=own_answers.path, tree_budget=4)
    back_to_plain = flags | {"init": tmp_path / "d", "drafter": "dflash"}
    assert f"has --drafter {kind}, not dflash" in train.refusal("run", out=tmp_path / "x", **back_to_plain)
    assert f"it has no {kind}" in train.refusal("export", tmp_path / "r", out=tmp_path / "t", format="transformers")


@pytest.mark.parametrize(("flags", "drafted"), [({}, 4), ({"no_sample_from_anchor": True}, 3)])
def test_engines_read_dsparks_block_size_as_the_tokens_that_it_drafts(store, flags, drafted, tmp_path):
    train("run", store=store.path, out=tmp_path / "r", steps=1, drafter="dspark", **SMALL_DRAFTER | flags)
    train("export", tmp_path / "r", out=tmp_path / "d")
    config = json.loads((tmp_path / "d/config.json").read_text())
    assert (config["block_size"], config["sample_from_anchor"]) == (drafted, not flags)
    assert len(train.json("eval", tmp_path / "d", store=store.path)["by_position"]) == drafted
    assert load_drafter(tmp_path / "d").drafter.config == load_drafter(tmp_path / "r").drafter.config
