"""`--engine` and `--engine-args`, as far as they go without vLLM."""

import json
import shutil
from importlib import metadata
from types import SimpleNamespace

import pytest
import torch

from dflash_extract.target import engines
from dflash_extract.target.vllm_engine.arguments import llm_arguments, require_whole_states, users_arguments
from dflash_shared.errors import DFlashError
from support.helpers import extract, make_target, snapshot, token_rows, write_rows


@pytest.fixture
def flags(store_flags, tmp_path):
    return store_flags | {"store": tmp_path / "s", "engine": "vllm"}


@pytest.fixture
def installed(monkeypatch):
    """Make it seem that this version of vLLM is installed, or none."""
    real_version = metadata.version

    def install(found):
        def version(name):
            if name != "vllm":
                return real_version(name)
            if found is None:
                raise metadata.PackageNotFoundError(name)
            return found

        monkeypatch.setattr(metadata, "version", version)

    return install


@pytest.mark.parametrize(("version", "error"), [(None, "needs vLLM"), ("0.9.2rc1+cu128", "0.9.2rc1+cu128 is too old")])
def test_a_missing_or_old_vllm_is_refused_before_anything_is_written(version, error, installed, flags):
    installed(version)
    assert error in extract.refusal("run", **flags)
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
    ],
)
def test_an_argument_that_would_spoil_the_states_is_refused_by_name(given, flags):
    assert f"cannot set {next(iter(given))}, because" in extract.refusal("run", engine_args=json.dumps(given), **flags)


def test_only_the_number_of_requests_can_replace_an_argument_of_ours():
    pretrained = SimpleNamespace(name="m", source_options={"revision": None, "trust_remote_code": False})
    ours = llm_arguments(pretrained, [0, 3], torch.float32, ranks=1, batch_tokens=64, max_length=64)
    for name in set(ours) - {"max_num_seqs"}:
        with pytest.raises(DFlashError, match=f"cannot set {name},"):
            users_arguments({name: ours[name]})
    assert users_arguments({"--max-num-seqs": 4, "load_format": "auto"}) == {"max_num_seqs": 4, "load_format": "auto"}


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


def test_vllm_gets_a_power_of_two_of_gpus_for_the_weights_as_they_are(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=80e9))
    pretrained = SimpleNamespace(engine="vllm", packed_weight_bytes=lambda: 150e9)
    assert [len(devices) for devices in engines.engine_devices(pretrained, "auto", None, None)] == [4, 4]
    pretrained.packed_weight_bytes = lambda: 62e9  # which transformers would put on one
    assert [len(devices) for devices in engines.engine_devices(pretrained, "auto", None, None)] == [2] * 4


def test_a_family_whose_states_vllm_takes_before_the_all_reduce_is_refused():
    pretrained = SimpleNamespace(name="m", text_config=SimpleNamespace(model_type="glm_moe_dsa"))
    require_whole_states(pretrained, ranks=1)
    with pytest.raises(DFlashError, match="only one GPU's share"):
        require_whole_states(pretrained, ranks=2)
