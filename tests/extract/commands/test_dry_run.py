"""The estimates of `dflash-extract run --dry-run`, against stores that were made and FLOPs that were counted."""

import re

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from support.helpers import extract, load_target, make_target, token_rows, write_rows


@pytest.mark.slow
def test_each_codecs_size_is_near_that_of_its_store(tmp_path):
    model = make_target(tmp_path / "m", hidden_size=128, tokenizer=False)
    flags = {"model": model, "data": write_rows(tmp_path / "d.jsonl", token_rows(150)), "shard_tokens": 2048}
    plan = extract.json("run", store=tmp_path / "none", dry_run=True, **flags)
    assert list(plan["codecs"]) == ["bf16", "int8", "int4", "int2"]
    assert plan["bytes"] == plan["codecs"]["int4"]["bytes"]
    extract("run", store=tmp_path / "exact", codec="bf16", **flags)
    for codec, size in plan["codecs"].items():
        made = extract.json("convert", tmp_path / "exact", tmp_path / codec, codec=codec)
        assert size["bytes_per_token"] == pytest.approx(made["bytes_per_token"], rel=0.06)
        assert size["fixed_bytes"] + size["bytes_per_token"] * plan["tokens"] == pytest.approx(size["bytes"])
    assert list(plan["by_bits"]) == ["1.5", "1", "0.6"]
    made = extract.json("convert", tmp_path / "exact", tmp_path / "bits", bits=0.6)
    assert plan["by_bits"]["0.6"]["bytes_per_token"] == pytest.approx(made["bytes_per_token"], rel=0.06)
    shorter = extract.json("run", store=tmp_path / "none", dry_run=True, **flags | {"max_length": 12})
    assert shorter["tokens"] < plan["tokens"]
    assert shorter["codecs"]["int4"]["fixed_bytes"] == plan["codecs"]["int4"]["fixed_bytes"] > 0


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_flops_are_those_of_the_targets_forward_pass(family, tmp_path):
    folder = make_target(tmp_path / "m", family, tokenizer=False)
    tokens = [5, 6, 7]
    data = write_rows(tmp_path / "d.jsonl", [{"input_ids": tokens, "loss_mask": [1] * 3}])
    plan = extract.json("run", model=folder, data=data, store=tmp_path / "s", dry_run=True)
    model = load_target(folder)
    model.set_experts_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        model(torch.tensor([tokens]))
    assert plan["flops"] == pytest.approx(counter.get_total_flops(), rel=0.02)
    assert plan["weight_bytes"] == sum(each.nbytes for each in model.parameters())
    assert plan["gpu_hours"] * 3600 * plan["assumed_tflops"] * 1e12 == pytest.approx(plan["flops"])


@pytest.mark.parametrize("gpus", [{"device": "cuda"}, {"device": "cuda:3"}, {"gpus_per_worker": 4, "workers": 2}])
def test_the_gpus_that_the_flags_name_need_not_be_here(gpus, store_flags, tmp_path):
    flags = store_flags | {"store": tmp_path / "s", "dry_run": True}
    assert extract.json("run", **flags | gpus)["flops"] == extract.json("run", **flags)["flops"]
    assert "--device cdua cannot be used" in extract.refusal("run", device="cdua", **flags)


def test_a_large_targets_estimate_is_readable_and_needs_only_its_config(data, tmp_path):
    sizes = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_key_value_heads": 8}
    transformers.Qwen3Config(**sizes, dtype="bfloat16").save_pretrained(tmp_path / "m")  # Qwen3-8B: 8.19B weights
    text = extract("run", model=tmp_path / "m", data=data, store=tmp_path / "s", dry_run=True)
    assert re.search(r"^with --codec int4 +2\.0 GB = 2\.0 GB fixed \+ 1\d\.\d kB a token$", text, re.M)
    assert re.search(r"^with --bits 0\.6 .* fixed \+ \d\.\d kB a token$", text, re.M)
    assert re.search(r"^device memory +about 2\d\.\d GB for each worker, of which 16\.4 GB are weights$", text, re.M)
    assert re.search(r"^GPU-hours .* at an assumed 500 TFLOP/s$", text, re.M)


def test_a_dry_run_counts_without_weights_and_writes_nothing(store, store_flags, target, tmp_path):
    (tmp_path / "config.json").write_bytes((target / "config.json").read_bytes())
    flags = store_flags | {"model": tmp_path, "store": tmp_path / "s", "final_hidden": True}
    plan = extract.json("run", dry_run=True, **flags)
    facts = extract.json("info", store.path)
    for name in ("documents", "tokens", "supervised_tokens", "shards", "layers"):
        assert plan[name] == facts[name], name
    assert 0.6 < plan["bytes"] / facts["bytes"] < 1.2
    assert plan["free_bytes"] > 0
    assert [file.name for file in tmp_path.iterdir()] == ["config.json"]
