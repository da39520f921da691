"""Tiny random models of the real classes, with the features of the published configs, from extraction to export."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from dflash_extract.checkpoint.pretrained import PretrainedTarget
from dflash_extract.settings import ModelSettings
from dflash_shared import open_store
from support.forward import CPU, EXACT, assert_store_equals_forward_pass
from support.helpers import (
    FAMILIES,
    SIZES,
    SMALL_DRAFTER,
    WIDTH,
    extract,
    load_target,
    make_target,
    token_rows,
    train,
    write_rows,
)
from support.live import load_outside
from support.tiny_families import tiny_model

DOCUMENTS = 5  # four in the training split, where they share a batch, and one held out
SPECIAL = {"image_token_id": 261, "video_token_id": 262}
MROPE = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
QWEN3_5 = FAMILIES["qwen3_5_text"] | {
    "layer_types": ["linear_attention"] * 3 + ["full_attention"] + ["linear_attention"] * 2,
    "rope_parameters": MROPE | {"mrope_interleaved": True, "mrope_section": [2, 1, 1]},
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": WIDTH}
WINDOWS = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"] * 3}
GEMMA4 = {"final_logit_softcapping": 1.5, "attention_k_eq_v": True, "use_bidirectional_attention": "vision"} | {
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 16,
    "global_head_dim": 16,
    "num_global_key_value_heads": 1,
    "hidden_size_per_layer_input": 0,
}
YARN = {"rope_type": "yarn", "rope_theta": 1.5e5, "factor": 32.0, "original_max_position_embeddings": 16}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
CONFIGS = {
    "qwen3_5": SPECIAL | {"text_config": QWEN3_5, "vision_config": QWEN_TOWER},
    "qwen3_5_moe": SPECIAL
    | {"text_config": QWEN3_5 | EXPERTS | {"shared_expert_intermediate_size": 16}, "vision_config": QWEN_TOWER},
    "qwen3": SIZES,
    "qwen3_moe": SIZES | EXPERTS,
    "llama": SIZES | {"rope_parameters": LLAMA3, "tie_word_embeddings": True},
    "gemma3": {"text_config": SIZES | WINDOWS, "vision_config": TOWER | {"image_size": 32}, "image_token_index": 261},
    "gemma4": SPECIAL
    | {"text_config": SIZES | WINDOWS | GEMMA4, "audio_config": None, "audio_token_id": 263}
    | {"vision_config": TOWER | {"head_dim": 8, "num_key_value_heads": 2, "position_embedding_size": 16}},
    "gpt_oss": SIZES | WINDOWS | {"num_local_experts": 4, "num_experts_per_tok": 2, "rope_parameters": YARN},
}


def make_model(folder, family):
    """In the class that the checkpoint is published for, with its vision tower if it has one."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(CONFIGS[family])))
    if "vision_config" in CONFIGS[family]:
        model = transformers.AutoModelForImageTextToText.from_config(config)
    else:
        model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder)
    return model.eval()


@pytest.fixture
def flags(tmp_path):
    data = write_rows(tmp_path / "d.jsonl", token_rows(DOCUMENTS))
    return {"model": tmp_path / "m", "data": data, "store": tmp_path / "s", "val_fraction": 0.2} | EXACT


@pytest.mark.parametrize(
    "family", [name if name == "qwen3_5" else pytest.param(name, marks=pytest.mark.slow) for name in CONFIGS]
)
def test_a_family_goes_from_extraction_to_export(family, flags, tmp_path):
    model = make_model(flags["model"], family)
    extract("run", **flags)
    store = open_store(flags["store"])
    assert_store_equals_forward_pass(store, model)
    embedding, head = store.embedding_and_lm_head(CPU, torch.float32)
    assert embedding.scale == pytest.approx(WIDTH**0.5 if "gemma" in family else 1)
    assert head.cap == (1.5 if family == "gemma4" else None)
    train("run", store=store.path, out=tmp_path / "r", steps=1, **SMALL_DRAFTER)
    train("export", tmp_path / "r", out=tmp_path / "d")
    assert load_outside(tmp_path / "d").target_layer_ids == store.layers


@pytest.mark.parametrize("family", ["inkling_mm_model", "glm5_next", "mistral3"])
@pytest.mark.slow
def test_a_wrapper_with_a_normed_embedding_several_streams_or_packed_rows_is_stored(family, flags, tmp_path):
    model = tiny_model(family)
    model.save_pretrained(flags["model"])
    extract("run", **flags)
    store = open_store(flags["store"])
    assert_store_equals_forward_pass(store, model)
    if family == "inkling_mm_model":
        assert store.manifest.target.vocab_size == model.config.text_config.unpadded_vocab_size == 260
        assert store.manifest.target.embedding_scale == 1
        train("run", store=store.path, out=tmp_path / "r", steps=1, mask_token_id=3, **SMALL_DRAFTER)


def test_a_layer_that_text_skips_cannot_be_an_anchor_layer(flags):
    tiny_model("mllama").save_pretrained(flags["model"])
    assert "does not run layers 3 on text; give --layers" in extract.refusal("run", layers="1,3", **flags)


def rewrite(folder, weights, quantisation):
    save_file({name: each.contiguous().clone() for name, each in weights.items()}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantisation}))


def test_an_fp8_checkpoint_gives_the_states_of_its_dequantised_weights(flags):
    model = make_model(flags["model"], "qwen3")
    weights = load_file(flags["model"] / "model.safetensors")
    for name, weight in model.named_parameters():
        if name.endswith("proj.weight"):
            scale = 2.0 ** torch.randint(-9, -6, (len(weight) // 16, weight.shape[1] // 16))
            spread = scale.repeat_interleave(16, 0).repeat_interleave(16, 1)
            weights[name] = (weight.data / spread).to(torch.float8_e4m3fn)
            weights[f"{name}_scale_inv"] = scale
            weight.data = weights[name].float() * spread
    rewrite(flags["model"], weights, {"quant_method": "fp8", "weight_block_size": [16, 16], "fmt": "e4m3"})
    extract("run", **flags)
    assert_store_equals_forward_pass(open_store(flags["store"]), model)


def test_an_mxfp4_checkpoint_gives_the_states_of_its_dequantised_weights(flags):
    model = make_model(flags["model"], "gpt_oss")
    weights = load_file(flags["model"] / "model.safetensors")
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])  # of the OCP's four-bit float, whose top bit is the sign
    for name, weight in model.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, inputs, outputs = weight.shape
            codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
            exponents = torch.randint(-6, -3, codes.shape[:-1])
            weight.data = (torch.cat([sizes, -sizes])[codes] * 2.0 ** exponents[..., None]).flatten(2).mT
            del weights[name]
            weights[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).byte()
            weights[f"{name}_scales"] = (exponents + 127).byte()
    plain = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    rewrite(flags["model"], weights, {"quant_method": "mxfp4", "modules_to_not_convert": plain})
    extract("run", **flags)
    assert_store_equals_forward_pass(open_store(flags["store"]), model)


@pytest.mark.parametrize("quantisation", [None, {"quant_method": "fp8"}])
def test_scales_that_would_be_ignored_are_refused(quantisation, flags):
    weights = load_file(make_target(flags["model"]) / "model.safetensors")
    name = "model.layers.0.mlp.up_proj.weight"
    weights |= {name: (100 * weights[name]).to(torch.float8_e4m3fn), f"{name}_scale": torch.tensor(0.01)}
    rewrite(flags["model"], weights, quantisation)
    assert f"it has {name}_scale" in extract.refusal("run", **flags)


@pytest.mark.parametrize("method", ["gptq", "awq", "bitsandbytes", "compressed-tensors"])
def test_other_quantisations_are_refused_by_name_and_can_be_previewed(method, flags):
    rewrite(make_target(flags["model"]), {"w": torch.zeros(1)}, {"quant_method": method})
    assert f"quantised with {method}" in extract.refusal("run", **flags)
    assert extract.json("preview", model=flags["model"], data=flags["data"])["documents"] == DOCUMENTS


OWN_CODE = """
from pathlib import Path

from transformers import LlamaConfig, LlamaForCausalLM

Path({mark!r}).touch()


class OwnConfig(LlamaConfig):
    model_type = "own"


class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


@pytest.mark.slow
def test_a_models_own_code_runs_only_when_it_is_trusted(flags, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = make_target(flags["model"])
    mark = tmp_path / "ran"
    model = load_target(folder)
    config = json.loads((folder / "config.json").read_text())
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "own", "auto_map": classes}))
    (folder / "own.py").write_text(OWN_CODE.format(mark=str(mark)))
    assert "pass --trust-remote-code" in extract.refusal("run", **flags) and not mark.exists()
    extract("run", trust_remote_code=True, **flags)
    assert mark.exists()
    pretrained = PretrainedTarget(ModelSettings(model=str(folder), trust_remote_code=True))
    assert pretrained.provisional_info([]).remote_code
    assert_store_equals_forward_pass(open_store(flags["store"]), model)
