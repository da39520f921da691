"""Replay's memory, traced."""

import pytest
import torch

from dflash_shared.target_head import Embedding, LMHead
from dflash_train.drafter.config import DrafterConfig
from dflash_train.drafter.model import Drafter
from dflash_train.evaluation.matching import match_document
from dflash_train.training.estimate import Trace
from support.helpers import VOCAB, WIDTH, document
from support.traced_validation import peak_bytes, recipe_store


@pytest.mark.slow
def test_the_recipes_validation_needs_less_memory_than_its_training_step(tmp_path):
    # The last anchors see the most context. That more anchors need no more memory is the next test.
    step, validation = peak_bytes(recipe_store(tmp_path, 16384), workers=8, answer_tokens=257, fsdp=True)
    gathered_weights_and_head = 11e9
    assert gathered_weights_and_head < validation < step


def traced_peak(prompt, answer):
    sizes = {"num_heads": 4, "num_kv_heads": 2, "head_dim": 8, "intermediate_size": 48, "rope_theta": 1e4}
    torch.manual_seed(0)
    drafter = Drafter(DrafterConfig(width=WIDTH, layers=[0, 2], block_size=4, mask_token_id=3, windows=[None], **sizes))
    weight = torch.randn(VOCAB, WIDTH)
    own = document([0] * prompt + [1] * answer)
    # Without its inference mode, in which the trace would not see the tensors inside an attention or a product.
    with torch.no_grad(), Trace() as trace:
        match_document.__wrapped__(drafter, own, own.hidden, Embedding(weight), LMHead(weight))
    return trace.peak_bytes


@pytest.mark.slow
def test_memory_grows_no_faster_than_the_document_and_hardly_with_its_anchors():
    whole_answer = traced_peak(0, 2048)
    assert whole_answer < 2 * traced_peak(0, 1024)
    assert whole_answer < 1.2 * traced_peak(1536, 512)
