"""A checkpoint has one set of weights, all of it is used, and that set is what a store records."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from dflash_extract.checkpoint.loading import load_model
from dflash_extract.checkpoint.pretrained import PretrainedTarget
from dflash_extract.settings import ModelSettings
from dflash_shared.errors import DFlashError
from support.forward import CPU
from support.helpers import extract, load_target, make_target, token_rows, write_rows
from support.model_hub import serve_as_hub

INDEX = "model.safetensors.index.json"


@pytest.fixture
def folder(target, tmp_path):
    return shutil.copytree(target, tmp_path / "m")


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return make_target(tmp_path_factory.mktemp("other"), seed=5, tokenizer=False)


def described(model, engine="transformers"):
    return PretrainedTarget(ModelSettings(model=str(model)), engine=engine)


def change_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def change_weights(folder, changes):
    file = folder / "model.safetensors"
    save_file({name: each.clone() for name, each in load_file(file).items()} | changes, file)


def write_index(folder, *files):
    places = {name: file for file in files for name in load_file(folder / file)}
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": places}))


def test_one_set_of_weights_has_one_fingerprint_however_it_is_saved(target, folder, other, tmp_path):
    expected = described(target).fingerprint
    load_target(target).save_pretrained(tmp_path / "sharded", max_shard_size="40KB")
    assert described(tmp_path / "sharded").fingerprint == expected != described(other).fingerprint
    write_index(folder, "model.safetensors")
    assert described(folder).fingerprint == expected
    (folder / INDEX).unlink()
    (folder / "model.safetensors").rename(folder / "ema.safetensors")
    change_config(folder, transformers_weights="ema.safetensors")
    assert described(folder).fingerprint == expected
    assert torch.equal(load_model(described(folder), [CPU]).lm_head.weight, load_target(target).lm_head.weight)


@pytest.mark.parametrize("second", [INDEX, "ema.safetensors", "shard-00001-model-00001-of-00001.safetensors"])
def test_a_second_set_is_refused_by_name_before_an_append(second, folder, other, store, data):
    shutil.copy(other / "model.safetensors", folder / ("part.safetensors" if second == INDEX else second))
    if second == INDEX:
        write_index(folder, "part.safetensors")
    elif second == "ema.safetensors":
        change_config(folder, transformers_weights=second)
    assert second in extract.refusal("run", model=folder, data=data, store=store.path, append=True, dry_run=True)
    assert second in extract.refusal("verify", store.path, model=folder)


@pytest.mark.parametrize("split", [{"val_fraction": 0.2}, {"val_fraction": 0, "codec": "int4"}])
def test_an_append_is_refused_if_other_weights_made_the_store_than_it_records(
    split, target, folder, store_flags, tmp_path, monkeypatch
):
    name = "model.layers.0.mlp.down_proj.weight"
    change_weights(folder, {name: -load_file(folder / "model.safetensors")[name]})
    flags = store_flags | split | {"store": tmp_path / "s"}
    with monkeypatch.context() as patch:
        patch.setattr(PretrainedTarget, "fingerprint", described(target).fingerprint)
        extract("run", **flags | {"model": folder})
    more = {"data": write_rows(tmp_path / "more.jsonl", token_rows(4, seed=1)), "append": True}
    assert "so other weights made it" in extract.refusal("run", **flags | more)


def test_an_index_that_outlived_its_shards_is_named(target, folder):
    model = load_target(target)
    model.save_pretrained(folder, max_shard_size="40KB")
    model.save_pretrained(folder)
    with pytest.raises(DFlashError, match=f"{INDEX} and model.safetensors.*remove the stale one"):
        described(folder).require_loadable()


def test_two_sets_on_the_hub_are_refused_without_a_download(folder, other, tmp_path, monkeypatch):
    shutil.copy(other / "model.safetensors", folder / "part.safetensors")
    write_index(folder, "part.safetensors")
    serve_as_hub({"us/mixed": folder}, tmp_path / "cache", monkeypatch)
    with pytest.raises(DFlashError, match="two sets of weights"):
        described("us/mixed").require_loadable()
    assert not list((tmp_path / "cache").glob("*/snapshots/*/*.safetensors"))


def test_shards_that_disagree_on_a_tensor_are_refused(folder):
    save_file({"model.norm.weight": torch.zeros(32)}, folder / "late.safetensors")
    write_index(folder, "model.safetensors", "late.safetensors")
    with pytest.raises(DFlashError, match=r"one model\.norm\.weight in"):
        _ = described(folder).fingerprint


@pytest.mark.parametrize("model", ["folder", "us/target"])
def test_a_stray_file_is_refused_only_for_vllm_which_would_load_it(model, target, folder, other, tmp_path, monkeypatch):
    shutil.copy(other / "model.safetensors", folder / "model.fp16.safetensors")
    serve_as_hub({"us/target": folder}, tmp_path / "cache", monkeypatch)
    model = folder if model == "folder" else model
    assert described(model).fingerprint == described(target, "vllm").fingerprint
    with pytest.raises(DFlashError, match=r"vLLM would load model\.fp16\.safetensors"):
        described(model, "vllm").require_loadable()


def test_a_config_cannot_lead_to_a_pickle_or_to_another_config(folder):
    (folder / "model.safetensors").unlink()
    change_config(folder, transformers_weights="adapter_model.bin")
    with pytest.raises(DFlashError, match=r"weights in adapter_model\.bin"):
        load_model(described(folder), [CPU])
    change_config(folder, configuration_files=["config.5.0.0.json"])
    with pytest.raises(DFlashError, match="configuration_files"):
        described(folder)


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("hf_quant_config.json", {"quantization": {"quant_algo": "W4A8_AWQ"}}),
        ("quantize_config.json", {"bits": 4, "quant_method": "gptq"}),
        ("quant_config.json", {"w_bit": 4}),
    ],
)
def test_a_quantisation_that_only_another_file_declares_is_refused(file, content, folder):
    (folder / file).write_text(json.dumps(content))
    with pytest.raises(DFlashError, match=f"is quantised as only its {file} declares"):
        described(folder).require_loadable()


@pytest.mark.parametrize(
    ("name", "shape", "error"),
    [
        ("model.layers.2.mlp.up_proj.weight", (64, 16), r"of shape \[64, 16\], and its config asks for \[64, 32\]"),
        ("model.layers.2.self_attn.q_proj.bias", (32,), "which LlamaForCausalLM would not use"),
        ("model.layers.0.self_attn.q_norm.weight", (8,), "would not use"),
        ("model.layers.1.mlp.up_proj.lora_A.default.weight", (2, 32), "would not use"),
        ("lm_head.bias", (264,), "would not use"),
    ],
)
def test_a_weight_that_has_no_place_in_the_model_is_named(name, shape, error, folder):
    change_weights(folder, {name: torch.ones(shape)})
    with pytest.raises(DFlashError, match=f"{name},? .*{error}"):
        load_model(described(folder), [CPU])


def test_other_heads_and_old_constants_may_go_unused(folder):
    names = ["v_head.summary.weight", "model.layers.6.eh_proj.weight", "model.layers.0.self_attn.k_scale"]
    change_weights(folder, {name: torch.ones(1) for name in names})
    load_model(described(folder), [CPU])
