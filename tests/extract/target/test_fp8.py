"""FP8 checkpoints as they are. A CPU has no block-scaled product, so one in plain arithmetic stands in for it."""

import pytest
import torch
import torch.nn.functional as F
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from dflash_extract.target import fp8
from dflash_shared import open_store
from support.forward import EXACT, assert_store_equals_forward_pass
from support.fp8_models import make_fp8_target, state_error
from support.helpers import extract, token_rows, write_rows


def plain_product(a, b, a_scales, a_kind, b_scales, b_kind):
    """Insists on the layouts of torch's own samples for these two kinds of scale."""
    rows, inner = a.shape
    columns = b.shape[1]
    blocks = inner // 128
    assert (a_kind, b_kind) == (F.ScalingType.BlockWise1x128, F.ScalingType.BlockWise128x128)
    assert a.dtype == b.dtype == torch.float8_e4m3fn
    assert a.is_contiguous() and b.T.is_contiguous()
    assert rows % 16 == 0
    assert a_scales.shape == (rows, blocks) and a_scales.T.is_contiguous()
    assert b_scales.shape == (blocks + -blocks % 4, columns // 128) and b_scales.T.is_contiguous()
    left = a.float() * a_scales.repeat_interleave(128, 1)
    right = b.float() * b_scales[:blocks].repeat_interleave(128, 0).repeat_interleave(128, 1)
    return (left @ right).bfloat16()


@pytest.fixture
def able_device(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(fp8, "_DEVICES", ("cpu",))
    monkeypatch.setattr(F, "scaled_mm", plain_product)
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)


@pytest.fixture
def flags(tmp_path):
    data = write_rows(tmp_path / "d.jsonl", token_rows(3))
    return {"model": tmp_path / "m", "data": data, "store": tmp_path / "s", "val_fraction": 0} | EXACT


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
def test_fp8_weights_run_as_they_are_where_the_device_can(family, able_device, flags):
    model = make_fp8_target(flags["model"], family)
    assert "runs in FP8, activations included" in extract.notes("run", **flags)
    assert extract.json("info", flags["store"])["kernels"]["fp8"] == "as published"
    assert 0.01 < state_error(open_store(flags["store"]), model) < 0.1  # the activations have 3 bits of mantissa
    assert extract.json("verify", flags["store"], model=flags["model"])["ok"]


def test_a_store_that_was_begun_dequantised_goes_on_so(able_device, flags, monkeypatch):
    model = make_fp8_target(flags["model"], "qwen3")
    with monkeypatch.context() as patch:
        patch.setattr(fp8, "_DEVICES", ("cuda",))
        assert "fp8 weights are dequantised, because cpu has no FP8 product" in extract.notes("run", **flags)
    (flags["store"] / "commits/train-000000.json").unlink()
    assert "because the store was begun so" in extract.notes("run", **flags)
    assert_store_equals_forward_pass(open_store(flags["store"]), model)


def test_a_store_that_was_begun_in_fp8_is_not_finished_dequantised(able_device, flags, monkeypatch):
    make_fp8_target(flags["model"], "qwen3")
    extract("run", **flags)
    (flags["store"] / "commits/train-000000.json").unlink()
    monkeypatch.setattr(fp8, "_DEVICES", ("cuda",))
    error = extract.refusal("run", **flags)
    assert "was begun in FP8" in error and "cpu has no FP8 product" in error


def no_product(*_):
    raise NotImplementedError("only on SM90")


@pytest.mark.parametrize(
    ("product", "choice", "cause"),
    [
        (no_product, {}, "no block-scaled FP8 product for this GPU (only on SM90)"),
        (lambda *given: plain_product(*given).flip(0), {}, "gives wrong results"),
        (plain_product, {"dtype": "float32"}, "--dtype float32 asks for that"),
    ],
)
def test_otherwise_they_are_dequantised_with_the_cause(product, choice, cause, able_device, flags, monkeypatch):
    model = make_fp8_target(flags["model"], "qwen3")
    monkeypatch.setattr(F, "scaled_mm", product)
    assert cause in extract.notes("run", **flags, **choice)
    assert extract.json("info", flags["store"])["kernels"]["fp8"] == "dequantised"
    assert_store_equals_forward_pass(open_store(flags["store"]), model)
