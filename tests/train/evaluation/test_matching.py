"""Replay's chunks and cache, against the training pass on one block at a time with all its logits."""

from dataclasses import replace
from itertools import pairwise, product

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from dflash_shared.target_head import Embedding, LMHead
from dflash_train.data.blocks import anchor_candidates, make_blocks
from dflash_train.drafter.config import DrafterConfig
from dflash_train.drafter.finite import NotFinite
from dflash_train.drafter.kinds import DRAFTERS
from dflash_train.drafter.model import BlockOutputs
from dflash_train.evaluation.matching import match_document
from support.helpers import WIDTH, document

VOCAB = 3  # so that a random drafter is often right
BUDGETS = [2, 9]
MASK = [1] * 30 + [0] * 25 + [1] * 2 + [0, 1, 0] + [1] * 28


def random_drafter(kind="dflash", **changes):
    shape = {"width": WIDTH, "layers": [0, 2], "block_size": 4, "mask_token_id": 0, "windows": [5, None]}
    shape |= {"num_heads": 6, "num_kv_heads": 2, "head_dim": 8, "intermediate_size": 48, "rope_theta": 1e4}
    shape |= {"drafter": kind, "vocab_size": VOCAB, "rank": 4, "selector_top_k": 2}
    if kind == "lilicorr":
        shape["extras"] = {"candidate_topk": 2}
    if kind == "dspine":
        shape["extras"] = {"transition_top_k": 2}
    drafter = DRAFTERS[kind](DrafterConfig(**shape | changes)).requires_grad_(False)
    torch.manual_seed(0)
    for weight in drafter.parameters():
        weight.normal_(mean=float(weight.ndim == 1), std=0.2)
    if kind == "dspine":
        drafter.transfer_codebook.normal_(std=0.3)
    return drafter


def inputs_of(drafter, mask=MASK, seed=5):
    own = document(mask, seed)
    weight = torch.randn(VOCAB, WIDTH, generator=torch.Generator().manual_seed(seed))
    own = replace(own, tokens=own.tokens % VOCAB)
    return drafter, own, own.hidden, Embedding(weight), drafter.own_lm_head(LMHead(weight, scale=0.3))


def one_block(anchor, drafter, own, states, embedding, head):
    """Return the labels, the drafted tokens, the log probabilities and the ranked prefixes of that anchor's block."""
    config = drafter.config
    blocks = make_blocks([own], [torch.tensor([anchor])], config.block_size, config.sample_from_anchor)
    drafting = drafter.drafting(BlockOutputs(drafter(states, blocks, embedding), blocks, states, embedding), head)
    logits = head(drafting.head_input[0, 1:])
    logprobs = logits.log_softmax(1)
    if drafting.lattice:
        drafted = drafting.lattice.greedy_path()[0].tolist()
        prefixes = ranked_paths(drafting.lattice)
    else:
        drafted = [int(drafting.choose(row[None], torch.tensor([0]), slot)) for slot, row in enumerate(logits, 1)]
        prefixes = ranked_prefixes(logprobs)
    return blocks.tokens[blocks.labelled].tolist(), drafted, logprobs, prefixes


def longest_start(labels, prefixes):
    return max(length for length in range(len(labels) + 1) if not length or tuple(labels[:length]) in prefixes)


def ranked_prefixes(logprobs):
    table = logprobs.tolist()
    prefixes = [each for depth in range(1, len(table) + 1) for each in product(range(VOCAB), repeat=depth)]
    return sorted(prefixes, key=lambda prefix: -sum(table[slot][token] for slot, token in enumerate(prefix)))


def ranked_paths(lattice):
    """Every prefix in the first block's lattice, the most probable first."""
    tokens = lattice.tokens[0].tolist()
    steps = lattice.steps[0].tolist()
    scores = {}
    for depth in range(1, len(tokens) + 1):
        for places in product(range(len(tokens[0])), repeat=depth):
            prefix = tuple(tokens[slot][place] for slot, place in enumerate(places))
            scores[prefix] = sum(steps[slot][a][b] for slot, (a, b) in enumerate(pairwise((0, *places))))
    return sorted(scores, key=lambda prefix: -scores[prefix])


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr("dflash_train.evaluation.matching._CPU_CHUNK_SLOTS", 44)
    monkeypatch.setattr("dflash_train.drafter.attention._CPU_GROUP_SLOTS", 12)
    monkeypatch.setattr("dflash_train.drafter.model._TOKENS_AT_ONCE", 19)


SHAPES = [
    {},
    {"windows": [2, 40], "is_causal": False},
    {"windows": [1, None], "is_causal": True, "num_kv_heads": 6, "block_size": 3},
]


@pytest.mark.parametrize(
    ("kind", "changes"), [*product(DRAFTERS, SHAPES), ("dspark", {"sample_from_anchor": True})], ids=str
)
def test_matches_equal_those_of_one_block_at_a_time(kind, changes, small_chunks):
    inputs = drafter, own, *_ = inputs_of(random_drafter(kind, **changes))
    budgets = BUDGETS if drafter.kind.drafts_trees else []
    matches = match_document(*inputs, budgets)

    loss = 0
    ranks = []
    # Each answer with an anchor has every 16th, from an offset that its tokens and its prompt's decide.
    sampled = [*range(own.tokens[:30].sum() % 16, 29, 16), 55, *range(60 + own.tokens.sum() % 16, 87, 16)]
    for anchor in anchor_candidates(own.loss_mask).tolist():
        labels, drafted, logprobs, prefixes = one_block(anchor, *inputs)
        chain = [tuple(drafted[: length + 1]) for length in range(len(drafted))]
        assert matches.chain[anchor] == longest_start(labels, chain)
        for budget in budgets:
            assert matches.trees[budget][anchor] == longest_start(labels, prefixes[:budget])
        if anchor in sampled:
            loss += F.nll_loss(logprobs[: len(labels)], torch.tensor(labels), reduction="sum").item()
            order = logprobs.argsort(descending=True).tolist()
            own_ranks = [order[slot].index(label) for slot, label in enumerate(labels)]
            ranks.append(own_ranks + [-1] * (len(drafted) - len(labels)))
    assert sum(matches.chain) > 10
    assert matches.loss == pytest.approx(loss, rel=1e-5)
    assert matches.label_ranks.tolist() == ranks


def test_a_block_at_the_first_token_has_no_context():
    inputs = inputs_of(random_drafter(), mask=[1, 1])
    (label,), _, logprobs, _ = one_block(0, *inputs)
    assert match_document(*inputs).loss == pytest.approx(-logprobs[0, label].item(), rel=1e-5)


def test_bfloat16_gives_nearly_the_same_matches(small_chunks):
    drafter, own, states, embedding, head = inputs = inputs_of(random_drafter())
    weight = embedding.weight.bfloat16()
    rounded = match_document(drafter, own, states, Embedding(weight), replace(head, weight=weight))
    exact = match_document(*inputs)
    assert rounded.loss == pytest.approx(exact.loss, rel=0.02)
    assert np.mean(np.equal(rounded.chain, exact.chain)) > 0.9


def test_each_token_of_the_context_is_projected_once(small_chunks):
    drafter = random_drafter()
    rows = []
    for module in (drafter.fc, drafter.layers[1].self_attn.k_proj):
        module.register_forward_hook(lambda _, given, out: rows.append(len(out) if out.ndim == 2 else 0))
    match_document(*inputs_of(drafter), BUDGETS)
    assert sum(rows) == 2 * len(MASK)


def test_equal_logits_do_not_put_every_label_first():
    drafter = random_drafter()
    drafter.norm.weight.zero_()
    inputs = _, own, *_ = inputs_of(drafter, mask=[1] * 12)
    anchor = own.tokens.sum() % 11
    assert match_document(*inputs).label_ranks.tolist() == [own.tokens[anchor + 1 : anchor + 4].tolist()]


@pytest.mark.parametrize(
    ("kind", "names", "value"),
    [
        ("dflash", ["layers.1.mlp.up_proj.weight"], torch.nan),
        ("dflash", ["layers.0.self_attn.q_norm.weight", "layers.0.self_attn.k_norm.weight"], 1e30),  # the scores
        ("dflash", ["norm.weight"], 6e37),  # the logits
        ("dspark", ["markov_head.markov_w1.weight", "markov_head.markov_w2.weight"], 1e30),
        ("dflash2", ["candidate_selector.predecessor_codebook", "candidate_selector.successor_codebook"], 1e30),
        ("lilicorr", ["lilicorr.output_norm.weight", "lilicorr.anchor_norm.weight"], 1e30),
    ],
)
def test_outputs_that_are_not_finite_are_refused_wherever_they_arise(kind, names, value):
    drafter = random_drafter(kind)
    for name in names:
        drafter.get_parameter(name).fill_(value)
    with pytest.raises(NotFinite):
        match_document(*inputs_of(drafter))
