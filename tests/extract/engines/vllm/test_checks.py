from dataclasses import replace

import pytest
import torch

from dflash_extract.engines.vllm import runner
from dflash_shared.errors import DFlashError
from dflash_shared.target_head import LMHead
from support.helpers import VOCAB, load_target


@pytest.fixture(scope="module")
def model(target):
    return load_target(target).requires_grad_(False)


@pytest.fixture(scope="module")
def output(model):
    return model(torch.linspace(VOCAB // 8, VOCAB // 2, 16).long()[None], output_hidden_states=True)


@pytest.mark.parametrize("is_quantised", [False, True])
def test_only_the_layer_itself_passes_for_layer_0(output, is_quantised):
    embedding, first, second = (states[0] for states in output.hidden_states[:3])
    runner.require_same_layer(first.bfloat16(), first, is_quantised=is_quantised)
    for wrong in (embedding, second, first.roll(1, 0), first * torch.nan):
        with pytest.raises(DFlashError, match="would not hold the layers asked for"):
            runner.require_same_layer(wrong.bfloat16(), first, is_quantised=is_quantised)


def test_only_the_targets_own_head_and_its_input_give_the_engines_tokens(model, output):
    logprobs, tokens = output.logits[0].log_softmax(1).max(1)
    predictions = list(zip(tokens.tolist(), logprobs.tolist(), strict=True))
    head = LMHead(model.lm_head.weight)
    final = output.hidden_states[-1][0]
    runner.require_same_predictions(head, final.bfloat16(), predictions)

    embedding_as_head = LMHead(model.get_input_embeddings().weight)
    earlier_layer = output.hidden_states[-2][0]
    for wrong in [(embedding_as_head, final), (replace(head, scale=2.0), final), (head, earlier_layer)]:
        with pytest.raises(DFlashError, match="the LM head that would be stored predicts"):
            runner.require_same_predictions(*wrong, predictions)
