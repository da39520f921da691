"""`--engine` and `--engine-args`, as far as they go without vLLM."""

import json
import shutil
from importlib import metadata
from types import SimpleNamespace

import pytest
import torch

from dflash_extract.checkpoint.pretrained import PretrainedTarget
from dflash_extract.engines import startup
from dflash_extract.engines.vllm.runner import VllmRunner, checked_engine_args, llm_arguments, vllm_version
from dflash_extract.settings import ExtractSettings, ModelSettings
from dflash_shared import open_store
from dflash_shared.errors import DFlashError
from support.forward import EXACT, assert_store_equals_forward_pass
from support.fp8_models import make_fp8_target
from support.helpers import extract, load_target, make_target, snapshot, token_rows, write_rows


@pytest.fixture
def flags(store_flags, tmp_path):
    return store_flags | {"store": tmp_path / "s", "engine": "vllm"}


@pytest.fixture
def installed(monkeypatch, tmp_path):
    """Make it seem that this version of vLLM is installed, or none."""

    def install(version, name="vllm"):
        if version is None:
            if "vllm" in metadata.packages_distributions():
                pytest.skip("vLLM is installed")
            return
        record = tmp_path / f"site/{name.replace('-', '_')}-{version}.dist-info"
        record.mkdir(parents=True)
        (record / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        (record / "top_level.txt").write_text("vllm\n")
        monkeypatch.syspath_prepend(record.parent)

    return install


@pytest.mark.parametrize(("version", "error"), [(None, "has none"), ("0.9.2rc1+cu128", "has 0.9.2rc1+cu128")])
def test_a_missing_or_old_vllm_is_refused_before_anything_is_written(version, error, installed, flags):
    installed(version)
    assert f"needs vLLM 0.32 or later, and this Python {error}" in extract.refusal("run", **flags)
    assert not flags["store"].exists()
    assert extract.json("run", dry_run=True, **flags)["documents"] == 40


@pytest.mark.parametrize(
    "given",
    [
        {"enable_prefix_caching": True},
        {"--tensor-parallel-size": 2},
        {"data_parallel_size": 2},
        {"quantization": "fp8"},
        {"hf_overrides": {"rope_theta": 1}},
        {"enable_lora": True},
        {"load_format": "dummy"},
        {"load_format": "auto"},
        {"load_format": "mistral"},
        {"config_format": "mistral"},
    ],
)
def test_an_argument_that_would_spoil_the_states_is_refused_by_name(given, flags):
    assert f"cannot set {next(iter(given))}, because" in extract.refusal("run", engine_args=json.dumps(given), **flags)


def test_a_build_of_vllm_under_another_name_is_found(installed):
    installed("0.33.1+cpu", name="vllm-for-cpus")
    assert vllm_version() == "0.33.1+cpu"


def test_only_the_number_of_requests_and_the_reader_of_safetensors_can_replace_an_argument_of_ours(target):
    pretrained = PretrainedTarget(ModelSettings(model=str(target)))
    ours = llm_arguments(pretrained, [0, 3], torch.float32, ranks=1, batch_tokens=64, max_length=64)
    for name in set(ours) - {"max_num_seqs", "load_format"}:
        with pytest.raises(DFlashError, match=f"cannot set {name},"):
            checked_engine_args("vllm", {name: ours[name]})
    given = {"--max-num-seqs": 4, "load_format": "fastsafetensors"}
    assert checked_engine_args("vllm", given) == {"max_num_seqs": 4, "load_format": "fastsafetensors"}


def test_a_batch_fits_vllms_buffer_though_shared_prefixes_make_it_longer_than_a_shard(
    flags, installed, monkeypatch, tmp_path
):
    model = load_target(flags["model"])

    class EngineOfTransformers:
        def __init__(self, arguments, devices, buffer):
            self.buffer = buffer.open()

        def prefill(self, documents, prompts=None, *, predict):
            passes = [model(each[None].long(), output_hidden_states=True) for each in documents]
            for plane, layer in enumerate((1, 3, 5, -1)):
                states = torch.cat([each.hidden_states[layer][0] for each in passes])
                self.buffer[plane, : len(states)] = states
            best = [each.logits[0, -1].log_softmax(0).max(0) for each in passes]
            return self.buffer[:, : len(states)], [(int(token), float(logprob)) for logprob, token in best]

    installed("0.36.0")
    monkeypatch.setattr("dflash_extract.engines.vllm.runner.Engine", EngineOfTransformers)
    rows = [{"input_ids": [*range(20, 80), last, 9], "loss_mask": [0] * 60 + [1, 1]} for last in range(100, 130)]
    flags |= {"data": write_rows(tmp_path / "d.jsonl", rows), "val_fraction": 0, "max_length": 64} | EXACT
    extract("run", **flags | {"layers": "0,2,4", "shard_tokens": 128, "batch_tokens": 4096})
    assert_store_equals_forward_pass(open_store(flags["store"]), model)


def test_a_flag_for_the_other_engine_is_refused(flags, store):
    assert "--no-pack is for --engine transformers" in extract.refusal("run", no_pack=True, **flags)
    arguments = {"engine_args": '{"seed": 1}'}
    assert "add --engine vllm" in extract.refusal("run", **flags | arguments | {"engine": "transformers"})
    assert "add --engine vllm" in extract.refusal("verify", store.path, model=flags["model"], **arguments)


def test_longrope_is_refused_where_vllm_would_rotate_differently(flags, tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 64}
    rope |= {"short_factor": [1.0] * 4, "long_factor": [2.0] * 4}
    flags["model"] = make_target(tmp_path / "m", rope_parameters=rope)
    assert "lower --max-length to 63" in extract.refusal("run", **flags)
    extract("run", dry_run=True, max_length=63, **flags)


def test_a_store_keeps_its_engine(flags, store, installed, tmp_path):
    installed("0.36.0")
    assert store.manifest.settings["engine"] == "transformers"
    shutil.copytree(store.path, flags["store"])
    before = snapshot(flags["store"])
    more = {"data": write_rows(tmp_path / "more.jsonl", token_rows(4, seed=1)), "append": True}
    for change in ({}, more):
        error = extract.refusal("run", final_hidden=True, **flags | change)
        assert "was made with --engine transformers (now vllm)" in error
    assert snapshot(flags["store"]) == before


def test_gpus_are_shared_out_without_overlap(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)

    def share_out(gpus, gpus_per_worker, workers):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        return startup.engine_devices(None, "auto", workers, gpus_per_worker)

    assert share_out(3, 1, None) == [["cuda:0"], ["cuda:1"], ["cuda:2"]]
    assert share_out(5, 2, None) == [["cuda:0", "cuda:1"], ["cuda:2", "cuda:3"]]
    assert share_out(8, 1, 1) == [["cuda:0"]]
    with pytest.raises(DFlashError, match="more than the 2 that are visible"):
        share_out(2, 1, 3)

    for name, value in {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1", "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    assert share_out(8, 2, None) == [["cuda:2", "cuda:3"]]


def test_vllm_gets_a_power_of_two_of_gpus_for_the_weights_as_they_are(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=80e9))
    pretrained = SimpleNamespace(engine="vllm", weight_bytes=lambda: 150e9)
    assert [len(devices) for devices in startup.engine_devices(pretrained, "auto", None, None)] == [4, 4]
    pretrained.weight_bytes = lambda: 62e9  # which transformers would put on one
    assert [len(devices) for devices in startup.engine_devices(pretrained, "auto", None, None)] == [2] * 4


def test_quantised_weights_count_as_they_are_only_in_vllm(tmp_path):
    weights = make_fp8_target(tmp_path, "qwen3").num_parameters()
    for engine, size in (("vllm", 1), ("transformers", 2)):
        assert PretrainedTarget(ModelSettings(model=str(tmp_path)), "bfloat16", engine).weight_bytes() == size * weights


def test_a_family_whose_states_vllm_takes_before_the_all_reduce_is_refused(installed, target):
    installed("0.9.0")  # so that a single rank gets as far as the next check
    pretrained = PretrainedTarget(ModelSettings(model=str(target)))
    pretrained.family = "glm_moe_dsa"
    for ranks, error in ((1, "needs vLLM"), (2, "only one GPU's share")):
        with pytest.raises(DFlashError, match=error):
            VllmRunner(pretrained, [0], ["cpu"] * ranks, ExtractSettings.model_construct())
