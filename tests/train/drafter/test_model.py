"""What a block may see."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

from dflash_shared.target_head import Embedding, LMHead
from dflash_train.data.blocks import make_blocks, sample_anchors
from dflash_train.drafter import attention
from dflash_train.drafter.attention import padded_flex_attention, plain_attention
from dflash_train.drafter.config import DrafterConfig
from dflash_train.drafter.model import Drafter
from support.helpers import VOCAB, WIDTH, document

WINDOWS = [[None, None], [6, None], [3, 3]]
DOCUMENTS = [document([0] * 4 + [1] * 14, 1), document([1] * 9 + [0] * 3 + [1] * 8, 2), document([0, 1, 1, 1], 3)]
ANCHORS = [torch.tensor([4, 9, 16]), torch.tensor([0, 7, 13, 14]), torch.tensor([1])]
WEIGHT = torch.randn(VOCAB, WIDTH, generator=torch.Generator().manual_seed(0))


def drafter(windows):
    torch.manual_seed(0)
    sizes = {"num_heads": 6, "num_kv_heads": 2, "head_dim": 16, "intermediate_size": 48, "rope_theta": 1e4}
    return Drafter(DrafterConfig(width=WIDTH, layers=[0, 2], block_size=5, mask_token_id=3, windows=windows, **sizes))


@torch.no_grad()
def logits(model, documents, anchors, attention=plain_attention):
    states = torch.cat([each.hidden for each in documents])
    hidden = model(states, make_blocks(documents, anchors, 5), Embedding(WEIGHT), attention)
    return LMHead(WEIGHT)(hidden)


def changed(original, rows):
    other = document(original.loss_mask.tolist(), seed=99)
    encoded = original.hidden
    encoded[rows] = other.hidden[rows] * 100
    return replace(original, encoded=encoded.unbind(1))


FLEX = partial(padded_flex_attention, token_budget=50, max_anchors=10)
both_paths = pytest.mark.parametrize("attention", [plain_attention, FLEX], ids=["plain", "flex"])
pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")


@both_paths
@pytest.mark.parametrize("windows", WINDOWS)
def test_block_never_sees_another_document(windows, attention):
    model = drafter(windows)
    others = [document(DOCUMENTS[0].loss_mask.tolist(), 7), DOCUMENTS[1], document([1] * 4, 8)]
    before, after = logits(model, DOCUMENTS, ANCHORS, attention), logits(model, others, ANCHORS, attention)
    assert torch.equal(before[3:7], after[3:7])
    assert not torch.equal(before[:3], after[:3])


@both_paths
@pytest.mark.parametrize("windows", WINDOWS)
def test_block_never_sees_states_at_or_after_its_anchor_nor_later_tokens(windows, attention):
    model, own, anchors = drafter(windows), DOCUMENTS[1], [torch.tensor([7, 8, 13])]
    before = logits(model, [own], anchors, attention)[0]
    future = replace(changed(own, slice(7, None)), tokens=torch.cat([own.tokens[:8], own.tokens[8:] + 1]))
    assert torch.equal(before, logits(model, [future], anchors, attention)[0])
    assert not torch.equal(before, logits(model, [changed(own, 6)], anchors, attention)[0])


def test_the_window_moves_with_each_slot():
    model, own, anchors = drafter([6]), DOCUMENTS[0], [torch.tensor([9])]
    moved = (logits(model, [own], anchors) != logits(model, [changed(own, 5)], anchors)).any(-1)
    assert moved[0].tolist() == [True, True, False, False, False]  # positions 9 and 10 reach back to 5


@pytest.mark.parametrize("windows", WINDOWS)
def test_flex_attention_equals_the_plain_path(windows):
    model = drafter(windows)
    torch.testing.assert_close(
        logits(model, DOCUMENTS, ANCHORS, FLEX), logits(model, DOCUMENTS, ANCHORS), atol=1e-4, rtol=1e-4
    )


LONG = [document([1] * length, length) for length in (700, 20, 100)]


@pytest.mark.parametrize("window", [None, 40, 400])
def test_the_block_masks_tiles_are_those_of_a_dense_mask(window, monkeypatch):
    masks = []
    monkeypatch.setattr(
        attention, "flex_attention", lambda query, *_, block_mask, **__: masks.append(block_mask) or query
    )
    attention._flex_kernel.cache_clear()
    sizes = {"token_budget": 900, "max_anchors": 210}
    logits(drafter([window]), LONG, sample_anchors(LONG, 200, 0, 1), partial(padded_flex_attention, **sizes))
    attention._flex_kernel.cache_clear()
    (ours,) = masks
    dense = create_block_mask(ours.mask_mod, None, None, *ours.seq_lengths, device="cpu")
    for name in ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices", "q_indices", "full_q_indices"):
        assert torch.equal(getattr(ours, name), getattr(dense, name)), name
    assert window == 40 or dense.full_kv_num_blocks.any()


def test_flex_attentions_gradients_equal_the_plain_paths(monkeypatch):
    # FlexAttention refuses a backward pass on a CPU only because Inductor has no kernel for it.
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_, **__: None)
    kernel = torch.compile(attention.flex_attention, backend="aot_eager", dynamic=False, fullgraph=True)
    monkeypatch.setattr(attention, "_flex_kernel", lambda compiled: kernel)
    model, blocks = drafter([6, None]), make_blocks(DOCUMENTS, ANCHORS, 5)
    states, gradients = torch.cat([each.hidden for each in DOCUMENTS]), []
    for path in (FLEX, plain_attention):
        hidden = model(states, blocks, Embedding(WEIGHT), path)
        gradients.append(torch.autograd.grad(LMHead(WEIGHT)(hidden).logsumexp(-1).sum(), list(model.parameters())))
    for (name, _), flex, plain in zip(model.named_parameters(), *gradients, strict=True):
        assert (flex - plain).norm() < 1e-4 * plain.norm(), name
