"""`--local-start`: where a new drafter attends, and that a released run goes on without it."""

import json
import shutil

import pytest
import torch

from dflash_shared.target_head import Embedding
from dflash_train.data.blocks import Blocks, DocumentExtent
from dflash_train.drafter.config import DrafterConfig
from dflash_train.drafter.model import Drafter, add_local_attention
from support.helpers import SMALL_DRAFTER, results, train

TOKENS, WIDTH, BLOCK, HEADS = 300, 256, 8, 4


def first_layer_attention(head_dim, rope_theta, mean_size, *, local):
    """The last slot's softmax over the context and its block, `[heads, positions]`, for a block at the very end."""
    generator = torch.Generator().manual_seed(0)
    config = DrafterConfig(
        width=WIDTH, layers=[0, 1], block_size=BLOCK, mask_token_id=0, windows=[None], num_heads=HEADS,
        num_kv_heads=1, head_dim=head_dim, intermediate_size=8, rope_theta=rope_theta,
    )  # fmt: skip
    mean = mean_size * torch.randn(2, WIDTH, generator=generator)
    states = mean + torch.randn(TOKENS, 2, WIDTH, generator=generator)
    embedding = Embedding(torch.randn(50, WIDTH, generator=generator) + torch.randn(WIDTH, generator=generator))
    drafter = Drafter(config)
    drafter.initialise(generator, mean, torch.ones(2, WIDTH))
    if local:
        add_local_attention(drafter, embedding, mean)
    anchor = TOKENS - 1
    tokens = torch.ones(1, BLOCK, dtype=torch.long)
    extent = DocumentExtent(slice(0, TOKENS), slice(0, 1))
    blocks = Blocks((extent,), torch.arange(TOKENS), torch.tensor([anchor]), tokens, tokens.bool(), BLOCK)
    found = []

    def attend(query, key, _value, context_key, _context_value):
        keys = torch.cat([context_key[:anchor, 0], key[0, :, 0]])
        found.append((query[0, -1] @ keys.T / head_dim**0.5).softmax(1))
        return query

    drafter(states, blocks, embedding, lambda *_: attend)
    return found[0]


@pytest.mark.parametrize(("head_dim", "rope_theta"), [(32, 1e5), (64, 1e4), (128, 1e7)])
def test_heads_begin_at_the_last_few_positions_and_each_further_back(head_dim, rope_theta):
    local = first_layer_attention(head_dim, rope_theta, 0.3, local=True)
    random = first_layer_attention(head_dim, rope_theta, 0.3, local=False)
    even_share = 16 / TOKENS
    assert local[:, -16:].sum(1).min() > 4 * even_share > random[:, -16:].sum(1).max()
    share_of_context = local[:, -24:-BLOCK].sum(1)
    assert share_of_context[-1] > 2 * share_of_context[0]


@pytest.mark.parametrize(("head_dim", "rope_theta"), [(32, 1e5), (64, 1e4), (128, 1e7)])
def test_states_without_a_mean_do_no_harm(head_dim, rope_theta):
    local = first_layer_attention(head_dim, rope_theta, 0.0, local=True)
    random = first_layer_attention(head_dim, rope_theta, 0.0, local=False)
    # Every head keeps a tenth of its attention near its own distance. The last one's is beyond the block.
    assert local[:-1, -BLOCK:].sum(1).min() > 0.1
    assert local[-1, -2 * BLOCK :].sum() > 0.1
    for near in (BLOCK, 2 * BLOCK):
        assert (local[:, -near:].sum(1) > 3 * random[:, -near:].sum(1)).all()


def settings_of(run):
    return json.loads((run / "run.json").read_text())["settings"]


@pytest.mark.slow
def test_a_run_that_was_begun_at_random_resumes_so(store, tmp_path):
    flags = SMALL_DRAFTER | {"store": store.path, "steps": 2, "checkpoint_every": 1}
    old = tmp_path / "old"
    train("run", out=tmp_path / "new", **flags)
    train("run", out=old, no_local_start=True, **flags)
    unbroken = results(old)
    assert results(tmp_path / "new")[0] != unbroken[0]

    record = json.loads((old / "run.json").read_text())
    del record["settings"]["local_start"], record["checksum"]
    (old / "run.json").write_text(json.dumps(record | {"format_version": 1}))
    shutil.rmtree(old / "checkpoints")  # so the first weights are drawn again
    train("run", out=old, **flags)
    assert results(old) == unbroken

    notes = train.notes("run", store=store.path, out=tmp_path / "more", from_checkpoint=old, steps=3, local_start=True)
    assert "--local-start has no effect with --from-checkpoint" in notes
    assert settings_of(tmp_path / "more")["local_start"] is False


@pytest.mark.slow
def test_init_gives_the_first_weights_and_says_so(store, run, tmp_path):
    flags = {"store": store.path, "steps": 1, "init": run}
    train("run", out=tmp_path / "plain", **flags)
    notes = train.notes("run", out=tmp_path / "asked", local_start=True, **flags)
    assert "--local-start has no effect with --init" in notes
    assert results(tmp_path / "asked") == results(tmp_path / "plain")
