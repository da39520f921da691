"""LiLiCorr's reranker against vLLM's own module, on the same weights and lattices."""

import os
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from dflash_train.data.blocks import make_blocks
from dflash_train.drafter.model import BlockOutputs
from dflash_train.weights.loading import load_drafter
from support.helpers import SMALL_DRAFTER, WIDTH, train
from support.outside_models import shaken
from support.vllm_server import ENVIRONMENT, NEEDS_VLLM, PYTHON, VERSION

pytestmark = NEEDS_VLLM


def shaken_export(store, folder, rank):
    """Export a LiLiCorr, and give it large random weights."""
    train("run", store=store.path, out=folder / "run", steps=1, drafter="lilicorr", rank=rank, **SMALL_DRAFTER)
    train("export", folder / "run", out=folder / "drafter")
    drafter = shaken(load_drafter(folder / "drafter").drafter)
    save_file(drafter.served_weights(), folder / "drafter/model.safetensors")
    return drafter


def scores_from_vllm(folder, **inputs):
    save_file({name: tensor.contiguous() for name, tensor in inputs.items()}, folder / "inputs")
    program = Path(__file__).with_name("lilicorr_head.py")
    command = [PYTHON, program, folder / "drafter", folder / "inputs", folder / "scores"]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": ""} | ENVIRONMENT, check=True)
    return load_file(folder / "scores")["scores"]


@pytest.mark.parametrize("rank", [64, WIDTH])  # at the drafter's own width, the tokens have no projection
@torch.no_grad()
def test_scores_and_drafted_tokens_equal_those_of_vllms_module(store, rank, tmp_path):
    with torch.enable_grad():
        drafter = shaken_export(store, tmp_path, rank)
    embedding, head = store.embedding_and_lm_head(torch.device("cpu"), torch.float32)
    documents = list(store.documents("val"))
    blocks = make_blocks(documents, [torch.arange(len(each.tokens)) for each in documents], 4)
    states = torch.cat([each.hidden for each in documents])
    hidden = drafter(states, blocks, embedding)
    lattice = drafter.drafting(BlockOutputs(hidden, blocks, states, embedding), head).lattice

    logprobs, candidates = (hidden[:, 1:] @ head.weight.T).log_softmax(2).topk(8)
    scores = scores_from_vllm(
        tmp_path,
        token_embeddings=embedding.weight[candidates],
        candidate_log_probs=logprobs,
        pass_hidden=hidden[:, 1:],
        anchor_hidden=drafter.context(states).roll(1, 0),
        anchor_valid=blocks.positions > 0,
    )
    torch.testing.assert_close(lattice.steps.log_softmax(3), scores.log_softmax(3), atol=1e-4, rtol=0)

    paths = []
    for own_candidates, own_scores in zip(candidates, scores, strict=True):
        place = 0
        paths.append([])
        for tokens, steps in zip(own_candidates, own_scores, strict=True):
            place = steps[place].argmax()
            paths[-1].append(int(tokens[place]))
    assert lattice.greedy_path().tolist() == paths != candidates[:, :, 0].tolist()
    difference = (lattice.steps.log_softmax(3) - scores.log_softmax(3)).abs().max()
    print(f"vLLM {VERSION}: {3 * len(paths)} drafted tokens are equal, and scores differ by {difference:.1e} at most")
