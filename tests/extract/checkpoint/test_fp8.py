"""FP8 checkpoints in transformers, which dequantises them."""

from unittest import mock

import pytest

from dflash_extract.engines.transformers.runner import TransformersRunner
from dflash_shared import open_store
from support.forward import EXACT, assert_store_equals_forward_pass
from support.fp8_models import make_fp8_target
from support.helpers import extract, token_rows, write_rows


@pytest.fixture
def flags(tmp_path):
    data = write_rows(tmp_path / "d.jsonl", token_rows(3))
    return {"model": tmp_path / "m", "data": data, "store": tmp_path / "s", "val_fraction": 0} | EXACT


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
@pytest.mark.slow
def test_fp8_weights_are_dequantised_and_the_faster_engine_is_named(family, flags):
    model = make_fp8_target(flags["model"], family)
    assert "fp8 weights are dequantised; --engine vllm" in extract.notes("run", **flags)
    assert extract.json("info", flags["store"])["kernels"]["fp8"] == "dequantised"
    assert_store_equals_forward_pass(open_store(flags["store"]), model)


@pytest.mark.slow
def test_a_store_that_was_begun_in_fp8_opens_and_is_not_finished_dequantised(flags):
    make_fp8_target(flags["model"], "qwen3")
    enable = TransformersRunner._enable_fast_paths

    def as_a_release_did_on_a_gpu(target, *arguments, **named):
        target.kernels["fp8"] = "as published"
        enable(target, *arguments, **named)

    with mock.patch.object(TransformersRunner, "_enable_fast_paths", as_a_release_did_on_a_gpu):
        extract("run", **flags)
    assert extract.json("verify", flags["store"], model=flags["model"])["ok"]
    (flags["store"] / "commits/train-000000.json").unlink()
    assert "was begun with FP8 activations" in extract.refusal("run", **flags)
