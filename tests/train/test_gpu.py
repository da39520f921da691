"""The GPU path (compiled FlexAttention, bfloat16) against the CPU's."""

import pytest
import torch

from dflash_train.batches import Batches
from dflash_train.step import Trainer
from helpers import SMALL_DRAFTER, extract, read_lines, resolved, train

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"sliding_layers": 1, "sliding_window": 6, "optimizer": "muon"},
        {"drafter": "dspark"},
        {"drafter": "dflash2"},
    ],
)
def test_steps_on_a_gpu_match_the_cpus(store, changes):
    settings = resolved(store, noise_start=0, compile=False, head_dim=64, num_heads=4, num_kv_heads=2, **changes)
    batches = Batches(store, settings)
    cpu, gpu = (Trainer(store, settings, torch.device(name)) for name in ("cpu", "cuda"))
    for step in (1, 2, 3):
        expected, got = cpu.step(step, batches(step)), gpu.step(step, batches(step))
        assert (got.loss, got.grad_norm) == pytest.approx((expected.loss, expected.grad_norm), rel=0.05)


@pytest.mark.parametrize("codec", ["bf16", "int4", "joint"])
def test_a_store_from_a_gpu_matches_the_target_on_the_cpu_and_trains(store_flags, target, codec, tmp_path):
    extract("run", store=tmp_path / "s", device="cuda", workers=1, **store_flags | {"codec": codec})
    assert extract.json("verify", tmp_path / "s", model=target, device="cpu")["ok"]
    train("run", store=tmp_path / "s", out=tmp_path / "r", steps=3, device="cuda", no_compile=True, **SMALL_DRAFTER)
    assert train.json("eval", tmp_path / "r", store=tmp_path / "s", device="cuda")["acceptance_length"] >= 1


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("mode", [{}, {"fsdp": True}], ids=["ddp", "fsdp"])
def test_two_gpus_match_one(store, mode, tmp_path):
    flags = SMALL_DRAFTER | {"store": store.path, "steps": 4, "rows_per_step": 2, "optimizer": "muon", "log_every": 1}
    for workers in (1, 2):
        train("run", out=tmp_path / str(workers), workers=workers, **flags, **mode)
    one, two = ([line["loss"] for line in read_lines(tmp_path / name / "metrics.jsonl")] for name in "12")
    assert two == pytest.approx(one, rel=0.02)
