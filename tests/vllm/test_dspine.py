"""DSpine's injections and refinement against vLLM's own module, on the same weights."""

import os
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from dflash_train.data.blocks import make_blocks
from dflash_train.drafter.model import BlockOutputs
from dflash_train.weights.loading import load_drafter
from support.helpers import SMALL_DRAFTER, train
from support.outside_models import shaken
from support.vllm_server import ENVIRONMENT, NEEDS_VLLM, PYTHON, VERSION

pytestmark = NEEDS_VLLM


def from_vllm(folder, **inputs):
    save_file({name: tensor.contiguous() for name, tensor in inputs.items()}, folder / "inputs")
    command = [
        PYTHON,
        Path(__file__).with_name("dspine_model.py"),
        folder / "drafter",
        folder / "inputs",
        folder / "out",
    ]
    result = subprocess.run(command, env=os.environ | {"PYTHONPATH": ""} | ENVIRONMENT, capture_output=True, text=True)
    if "cannot import name 'qwen3_dspine'" in result.stderr:
        pytest.skip(f"vLLM {VERSION} has no DSpine")
    assert result.returncode == 0, result.stderr
    return load_file(folder / "out")


def test_injections_and_drafted_tokens_equal_those_of_vllms_module(store, tmp_path):
    flags = SMALL_DRAFTER | {"num_draft_layers": 3, "drafter": "dspine", "rank": 16, "head_dim": 32}
    train("run", store=store.path, out=tmp_path / "run", steps=1, **flags)
    train("export", tmp_path / "run", out=tmp_path / "drafter")
    drafter = shaken(load_drafter(tmp_path / "drafter").drafter).requires_grad_(False)
    save_file(drafter.served_weights(), tmp_path / "drafter/model.safetensors")

    embedding, head = store.embedding_and_lm_head(torch.device("cpu"), torch.float32)
    documents = list(store.documents("val"))
    blocks = make_blocks(documents, [torch.arange(len(each.tokens)) for each in documents], 4)
    states = torch.cat([each.hidden for each in documents])
    seen = []
    for layer in drafter.layers:
        layer.register_forward_hook(lambda _, given, result: seen.append((given[0], result)))
    hidden = drafter(states, blocks, embedding)
    layer_inputs, layer_outputs = map(torch.stack, zip(*seen, strict=True))
    theirs = from_vllm(tmp_path, layer_outputs=layer_outputs, anchor_tokens=blocks.tokens[:, 0], lm_head=head.weight)
    torch.testing.assert_close(theirs["layer_inputs"][1:], layer_inputs[1:].flatten(1, 2), atol=1e-3, rtol=1e-4)

    everyone = torch.arange(len(hidden))
    place, expected = torch.zeros_like(everyone), []
    drafted = blocks.tokens.clone()  # each slot's label gives way to what is drafted, which the next slot then sees
    for slot in (1, 2, 3):
        place = theirs["scores"][everyone, slot - 1, place].argmax(1)
        expected.append(theirs["candidates"][everyone, slot - 1, place])
        drafting = drafter.drafting(BlockOutputs(hidden, replace(blocks, tokens=drafted), states, embedding), head)
        drafted[:, slot] = drafting.choose(head(drafting.head_input[:, slot]), everyone, slot)
    assert drafted[:, 1:].tolist() == torch.stack(expected, 1).tolist() != theirs["candidates"][:, :, 0].tolist()
    print(f"vLLM {VERSION}: {drafted[:, 1:].numel()} drafted tokens are equal")
