"""YaRN, against transformers' own, and from a flag to an export."""

import json

import pytest
import torch
import transformers
from transformers.models.qwen3.modeling_qwen3 import Qwen3RotaryEmbedding

from dflash_train.api import load_drafter
from dflash_train.drafter.layers import rotation
from support.helpers import SMALL_DRAFTER, train

pytestmark = pytest.mark.usefixtures("no_estimate")


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 32768},
        {"type": "yarn", "factor": 2.5, "original_max_position_embeddings": 20, "beta_fast": 2, "beta_slow": 0.5},
    ],
)
def test_an_export_rotates_in_transformers_as_the_run_did(scaling, run, store, tmp_path):
    train("run", from_checkpoint=run, store=store.path, out=tmp_path / "r", steps=5, rope_scaling=json.dumps(scaling))
    train("run", config=tmp_path / "r/config.toml")  # which holds it in a form that is read back
    train("export", tmp_path / "r", out=tmp_path / "e")
    config = load_drafter(tmp_path / "r").config
    assert load_drafter(tmp_path / "e").config.rope_scaling == config.rope_scaling

    positions = torch.tensor([0, 1, 17, 999])
    theirs = Qwen3RotaryEmbedding(transformers.AutoConfig.from_pretrained(tmp_path / "e"))
    for got, expected in zip(rotation(positions, config), theirs(torch.zeros(1), positions[None]), strict=True):
        torch.testing.assert_close(got[:, 0].repeat(1, 2), expected[0], rtol=0, atol=2e-4)
    assert not torch.allclose(rotation(positions, config).cos, rotation(positions, load_drafter(run).config).cos)


@pytest.mark.parametrize(
    "text", ["yarn", "[]", '{"rope_type": "linear", "factor": 2}', '{"rope_type": "yarn", "factor": 2}']
)
def test_another_scaling_is_refused_by_the_flag(text, store):
    assert "--rope-scaling" in train.refusal("run", store=store.path, out="unused", rope_scaling=text, **SMALL_DRAFTER)
