"""The GPU path (compiled, FlexAttention, bfloat16) against plain float32 steps on the CPU.

With DFLASH_REHEARSE=1 they run without a GPU, on as much of that path as a CPU has.
"""

import os

import pytest
import torch

from dflash_shared.devices import pick_device
from dflash_train.data.batches import Batches
from dflash_train.training.step import Trainer
from support.helpers import SMALL_DRAFTER, extract, read_lines, resolved, train

REHEARSAL = os.environ.get("DFLASH_REHEARSE") == "1"
DEVICE = "cpu" if REHEARSAL else "cuda"
pytestmark = pytest.mark.skipif(not REHEARSAL and not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize(
    "changes",
    [
        {"train_vocab": 150},
        {"sliding_layers": 1, "sliding_window": 6, "optimizer": "muon", "compile": True},
        {"drafter": "dspark"},
        {"drafter": "dflash2"},
        {"drafter": "lilicorr", "convolutions": True, "optimizer": "muon", "compile": True},
        {"drafter": "dspine", "optimizer": "muon", "compile": True},
        {"flex_attention": False},
        {"precision": "float8", "optimizer": "muon", "compile": True},
    ],
)
def test_steps_on_a_gpu_match_the_cpus(store, changes):
    shape = {"noise_start": 0, "compile": False, "head_dim": 64, "num_heads": 4, "num_kv_heads": 2}
    tuned = resolved(store, **{"precision": "bfloat16"} | shape | changes)
    plain = tuned.model_copy(update={"precision": "float32", "compile": False})
    cpu, gpu = Trainer(store, plain, torch.device("cpu")), Trainer(store, tuned, pick_device(DEVICE))
    on_cpu, on_gpu = Batches(store, plain), Batches(store, tuned, device=pick_device(DEVICE))
    for step in (1, 2, 3):
        expected, got = cpu.step(step, on_cpu(step)), gpu.step(step, on_gpu(step))
        assert (got.loss, got.grad_norm) == pytest.approx((expected.loss, expected.grad_norm), rel=0.05)


@pytest.mark.parametrize("codec", ["bf16", "int4", "principal"])
def test_a_store_from_a_gpu_matches_the_target_and_a_run_is_judged_as_on_the_cpu(store_flags, target, codec, tmp_path):
    store, run = tmp_path / "s", tmp_path / "r"
    flags = {name: value for name, value in store_flags.items() if name != "codec"}
    coding = {"bits": 2} if codec == "principal" else {"codec": codec}
    extract("run", store=store, device=DEVICE, workers=1, **flags, **coding)
    assert extract.json("verify", store, model=target, device="cpu")["ok"]
    train("run", store=store, out=run, steps=3, device=DEVICE, workers=1, no_compile=True, **SMALL_DRAFTER)
    got = train.json("eval", run, store=store, device=DEVICE, precision="bfloat16")
    assert got["loss"] == pytest.approx(train.json("eval", run, store=store, device="cpu")["loss"], rel=0.01)


def test_a_drafter_that_has_learned_is_accepted_as_often_as_on_the_cpu(own_answers, learned):
    flags = {"store": own_answers.path, "tree_budget": 8}
    expected = train.json("eval", learned, device="cpu", **flags)
    got = train.json("eval", learned, device=DEVICE, precision="bfloat16", **flags)
    assert expected["acceptance_length"] > 1.15  # a drafter that is never accepted would agree whatever the device did
    assert got["acceptance_length"] == pytest.approx(expected["acceptance_length"], rel=0.03)
    assert got["trees"][0]["acceptance_length"] == pytest.approx(expected["trees"][0]["acceptance_length"], rel=0.03)


@pytest.mark.skipif(not REHEARSAL and torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize(
    "mode", [{}, {"fsdp": True}, {"precision": "float8"}], ids=["weights kept", "weights freed", "float8"]
)
def test_two_gpus_match_one(store, mode, tmp_path):
    flags = SMALL_DRAFTER | {"store": store.path, "steps": 4, "rows_per_step": 2, "optimizer": "muon", "log_every": 1}
    for workers in (1, 2):
        train(
            "run",
            out=tmp_path / str(workers),
            workers=workers,
            device=DEVICE,
            **{"precision": "bfloat16"} | flags | mode,
        )
    one = read_lines(tmp_path / "1/metrics.jsonl")
    two = read_lines(tmp_path / "2/metrics.jsonl")
    for key in ("loss", "grad_norm"):  # so early in a run, only the norm would show a wrong sum of the gradients
        assert [line[key] for line in two] == pytest.approx([line[key] for line in one], rel=0.02), key
