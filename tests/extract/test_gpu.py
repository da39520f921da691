"""Extraction's GPU path (bfloat16, packed, compiled) against the target's own forward pass in float32.

With DFLASH_REHEARSE=1 and no GPU, the same tests run on the CPU.
"""

import os
from importlib.util import find_spec

import pytest
import torch
import transformers

from dflash_shared import open_store
from support.fp8_models import WIDE, make_fp8_target, state_error
from support.helpers import extract, make_target, write_rows

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
# The 27B target's, so that the benchmark finds flash-linear-attention's kernels compiled.
DELTA_NET = {"linear_num_key_heads": 16, "linear_num_value_heads": 48}
DELTA_NET |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
pytestmark = pytest.mark.skipif(not HAS_GPU and os.environ.get("DFLASH_REHEARSE") != "1", reason="needs a GPU")


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    torch._dynamo.reset()


@pytest.fixture
def flags(tmp_path):
    """Several batches, with documents on both sides of the delta rule's chunk of 64 tokens.

    Some share prefixes, in a tree that is larger than a batch.
    """
    generator = torch.Generator().manual_seed(0)
    lengths = (3, 17, 63, 64, 65, 130, 200, 333, 400, 90)
    documents = [torch.randint(4, 260, (n,), generator=generator).tolist() for n in lengths]
    documents += [documents[8][:fork] + documents[5][:own] for fork, own in ((16, 100), (70, 2), (72, 65), (399, 30))]
    data = write_rows(tmp_path / "d.jsonl", [{"input_ids": ids, "loss_mask": [1] * len(ids)} for ids in documents])
    files = {"model": tmp_path / "m", "data": data, "store": tmp_path / "s"}
    return files | {"device": DEVICE, "workers": 1, "batch_tokens": 512, "val_fraction": 0}


def exact_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, use_kernels=False)


@torch.no_grad()
def teacher_error(store, model):
    """The largest gap in nats between a stored log-probability and the model's own."""
    gaps = []
    for document in store.documents():
        logprobs = model(document.tokens[None]).logits[0, :-1].log_softmax(1)
        expected = logprobs.gather(1, document.teacher_ids[:-1].long())
        gaps.append((document.teacher_logprobs[:-1, :-1] - expected).abs().max().item())
    return max(gaps)


def test_a_gated_delta_net_target_matches_its_own_forward_pass_and_uses_the_fast_kernel(flags):
    model = exact_model(make_target(flags["model"], "qwen3_5_text", tokenizer=False, **WIDE | DELTA_NET))
    kernels = extract.json("run", dtype="bfloat16", compile=True, codec="int8", **flags)["kernels"]
    store = open_store(flags["store"])
    assert state_error(store, model) < 0.04 and teacher_error(store, model) < 0.1
    assert (kernels["rows"], kernels["layers"]) == ("packed", "compiled")
    assert kernels["gated_delta_rule"].startswith("flash-linear-attention") == (HAS_GPU and bool(find_spec("fla")))


@pytest.mark.parametrize("choice", [{"no_compile": True}, {"no_pack": True}], ids=["packed", "padded"])
def test_the_plain_paths_match_it_too(choice, flags):
    model = exact_model(make_target(flags["model"], tokenizer=False, **WIDE))
    extract("run", dtype="bfloat16", codec="bf16", **flags, **choice)
    store = open_store(flags["store"])
    assert state_error(store, model) < 0.04 and teacher_error(store, model) < 0.1


def test_a_codec_that_is_fitted_on_the_device_loses_no_more_than_on_the_cpu(flags, tmp_path):
    """The target runs in float32 on both, so only fitting and encoding can differ."""
    make_target(flags["model"], tokenizer=False, **WIDE)

    def stored_states(name, **changes):
        extract("run", **flags | {"store": tmp_path / name, "dtype": "float32", "no_compile": True} | changes)
        return torch.cat([document.hidden for document in open_store(tmp_path / name).documents()])

    exact = stored_states("exact", codec="bf16", device="cpu")
    on_cpu = (stored_states("cpu", bits=2, device="cpu") - exact).norm().item()
    on_device = (stored_states("device", bits=2) - exact).norm().item()
    assert on_device == pytest.approx(on_cpu, rel=0.02)


def test_a_store_from_the_device_verifies_on_the_cpu(flags):
    make_target(flags["model"], tokenizer=False, **WIDE)
    extract("run", no_compile=True, bits=2, **flags)
    assert extract.json("verify", flags["store"], model=flags["model"], device="cpu")["ok"]


def test_an_fp8_checkpoint_is_dequantised(flags):
    model = make_fp8_target(flags["model"], "qwen3")
    assert extract.json("run", codec="bf16", **flags)["kernels"]["fp8"] == "dequantised"
    assert state_error(open_store(flags["store"]), model) < 0.04
