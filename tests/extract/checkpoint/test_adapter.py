"""An adapter as `--model` gives what the PeftModel gave when it was saved, unmerged, or is refused by name."""

import json
import shutil
from copy import deepcopy

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from dflash_extract.checkpoint.loading import load_model
from dflash_extract.checkpoint.pretrained import PretrainedTarget
from dflash_extract.settings import ModelSettings
from dflash_shared import open_store
from dflash_shared.errors import DFlashError
from support.forward import CPU, EXACT, assert_store_equals_forward_pass
from support.fp8_models import make_fp8_target
from support.helpers import (
    STOP,
    TEMPLATE,
    VOCAB,
    chat,
    extract,
    load_target,
    make_target,
    read_lines,
    token_rows,
    write_rows,
)
from support.model_hub import COMMIT, commit_of, serve_as_hub
from support.tiny_families import tiny_model

pytestmark = pytest.mark.filterwarnings("ignore")  # peft's, as the tests make adapters
WEIGHTS = "adapter_model.safetensors"
SOME = {"target_modules": ["v_proj", "up_proj"]}
TOKENS = torch.arange(3, 260, 7)[None]


def lora(**changes):
    return peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "task_type": "CAUSAL_LM"} | SOME | changes)


def tune(model, config, folder):
    """Move every trainable weight and save the adapter. Returns the base model with the adapter in it, unmerged."""
    torch.manual_seed(1)
    tuned = peft.get_peft_model(model, config)
    for weight in tuned.parameters():
        if weight.requires_grad:
            weight.data += 0.05 * torch.randn_like(weight)
    tuned.save_pretrained(folder)
    return model.eval()


def described(model):
    return PretrainedTarget(ModelSettings(model=str(model)))


@torch.no_grad()
def assert_loads_as(model, expected, tokens=TOKENS):
    logits = load_model(described(model), [CPU])(input_ids=tokens).logits
    torch.testing.assert_close(logits, expected(input_ids=tokens).logits, rtol=1e-3, atol=1e-4)


def change_config(folder, **changes):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def change_weights(folder, change):
    weights = {name: each.clone() for name, each in load_file(folder / WEIGHTS).items()}
    change(weights)
    save_file(weights, folder / WEIGHTS)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "adapter"


@pytest.fixture
def tuned(target, folder):
    return tune(load_target(target), lora(), folder)


CONFIGS = {
    "rslora": lora(use_rslora=True, rank_pattern={"up_proj": 2}, alpha_pattern={"v_proj": 20}),
    "dora": lora(use_dora=True, target_modules="all-linear"),
    "pissa": lora(init_lora_weights="pissa"),
    "olora": lora(init_lora_weights="olora"),
    "some layers": lora(layers_to_transform=[1, 4]),
    "saved head": lora(modules_to_save=["lm_head", "norm"]),
    "saved embedding": lora(modules_to_save=["embed_tokens"]),
    "saved and tied": lora(modules_to_save=["embed_tokens"], ensure_weight_tying=True),
    "on the head": lora(target_modules=["lm_head"]),
    "on the embedding": lora(target_modules=["embed_tokens"]),
    "on both": lora(target_modules=["embed_tokens", "lm_head"]),
    "on both, tied": lora(target_modules=["embed_tokens"], ensure_weight_tying=True),
    "token rows": lora(trainable_token_indices=[10, 17]),
    "adalora": peft.AdaLoraConfig(total_step=10, **SOME),
    "ia3": peft.IA3Config(feedforward_modules=["up_proj"], **SOME),
    "loha": peft.LoHaConfig(**SOME),
    "lokr": peft.LoKrConfig(**SOME),
    "oft": peft.OFTConfig(oft_block_size=8, **SOME),
    "vera": peft.VeraConfig(r=4, **SOME),
    "norms": peft.LNTuningConfig(),
    "only token rows": peft.TrainableTokensConfig(token_indices=[10, 17]),
}


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("kind", CONFIGS)
def test_each_kind_of_adapter_gives_its_unmerged_logits(kind, is_tied, folder, tmp_path):
    base = make_target(tmp_path / "base", tokenizer=False, tie_word_embeddings=is_tied)
    assert_loads_as(folder, tune(load_target(base), deepcopy(CONFIGS[kind]), folder))


@pytest.mark.slow
def test_an_adapter_serves_every_command(tuned, target, folder, store_flags, tmp_path):
    prompts = write_rows(tmp_path / "p.jsonl", [chat("Why?")])
    extract("generate", model=folder, data=prompts, out=tmp_path / "a.jsonl", max_new_tokens=12, device="cpu")
    [row] = read_lines(tmp_path / "a.jsonl")
    prompt = row["input_ids"][: row["loss_mask"].index(1)]
    assert row["input_ids"] == tuned.generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False)[0].tolist()
    assert extract.json("preview", model=folder, data=tmp_path / "a.jsonl")["documents"] == 1

    flags = store_flags | EXACT | {"model": folder, "store": tmp_path / "s"}
    assert extract.json("run", dry_run=True, **flags)["documents"] == 40
    assert "use --engine transformers" in extract.refusal("run", engine="vllm", **flags)
    assert f"the adapter {folder}, merged into {target}" in extract.notes("run", workers=2, **flags)
    more = flags | {"data": write_rows(tmp_path / "more.jsonl", token_rows(4, seed=1)), "append": True}
    assert "other weights" in extract.refusal("run", **more | {"model": target})
    extract("run", **more)
    assert_store_equals_forward_pass(open_store(flags["store"]), tuned)
    assert extract.json("verify", flags["store"], model=folder)["ok"]


def test_the_fingerprint_follows_every_value_and_the_base_but_no_path(tuned, target, folder, tmp_path):
    first = described(folder).fingerprint
    moved = shutil.copytree(target, tmp_path / "moved")
    change_config(folder, base_model_name_or_path=str(moved), target_modules=["v_proj", "up_proj"])
    assert described(folder).fingerprint == first
    change_config(folder, target_modules=["up_proj", "v_proj"])
    assert described(folder).fingerprint == first

    seen = {first, described(target).fingerprint}
    change_config(folder, lora_alpha=7)
    seen.add(described(folder).fingerprint)
    change_weights(folder, lambda weights: weights[min(weights)].view(-1)[70].add_(1))
    seen.add(described(folder).fingerprint)
    make_target(moved, seed=3)
    assert len(seen | {described(folder).fingerprint}) == 5


def test_an_adapter_in_its_bases_folder_is_applied_once(tuned, target, folder, tmp_path):
    alone = described(folder).fingerprint
    shutil.copytree(target, folder, dirs_exist_ok=True)
    for base in (target, folder, tmp_path / "gone"):
        change_config(folder, base_model_name_or_path=str(base))
        assert described(folder).fingerprint == alone
    assert_loads_as(folder, tuned)

    change_config(folder, base_model_name_or_path=str(target))
    load_model(described(folder), [CPU]).save_pretrained(folder)
    with pytest.raises(DFlashError, match="may have it merged in"):
        _ = described(folder).fingerprint
    (folder / "adapter_config.json").unlink()
    with pytest.raises(DFlashError, match=r"without its adapter_config\.json"):
        described(folder)


@pytest.mark.parametrize("is_tied", [False, True])
def test_added_tokens_come_with_the_adapters_tokenizer_template_and_stop_tokens(is_tied, folder, tmp_path):
    base = make_target(tmp_path / "base", tie_word_embeddings=is_tied)
    transformers.GenerationConfig(eos_token_id=[STOP, 3]).save_pretrained(base)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens([f"<new{number}>" for number in range(8)], special_tokens=True)
    tokenizer.chat_template = TEMPLATE.replace("<|end|>", "<new7>")
    model = load_target(base)
    model.resize_token_embeddings(len(tokenizer))
    tuned = tune(model, lora(modules_to_save=["embed_tokens", "lm_head"]), folder)
    tokenizer.save_pretrained(folder)
    transformers.GenerationConfig(eos_token_id=[STOP, VOCAB + 3]).save_pretrained(folder)

    data = write_rows(tmp_path / "d.jsonl", [chat("Hello", "Hi there")])
    extract("run", model=folder, data=data, store=tmp_path / "s", **EXACT)
    store = open_store(tmp_path / "s")
    assert store.manifest.target.vocab_size == store.manifest.target_config["vocab_size"] == VOCAB + 4
    assert store.manifest.target.stop_token_ids == [STOP, VOCAB + 3]
    assert VOCAB + 3 in store[0].tokens
    assert_store_equals_forward_pass(store, tuned)


def test_added_tokens_need_both_tables(target, folder):
    model = load_target(target)
    model.resize_token_embeddings(VOCAB + 4)
    assert_loads_as(folder, tune(model, lora(), folder), torch.tensor([[5, VOCAB + 3, 6]]))
    change_weights(folder, lambda weights: weights.pop("base_model.model.lm_head.weight"))
    with pytest.raises(DFlashError, match="only one of the embedding and the LM head"):
        load_model(described(folder), [CPU])


def test_a_config_beside_the_adapter_must_have_the_bases_rope(tuned, target, folder):
    config = json.loads((target / "config.json").read_text())
    config |= {"rope_theta": config.pop("rope_parameters")["rope_theta"], "rope_scaling": None}  # as in transformers 4
    config |= {"use_cache": False, "quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}}
    (folder / "config.json").write_text(json.dumps(config))
    assert_loads_as(folder, tuned)
    (folder / "config.json").write_text(json.dumps(config | {"rope_scaling": {"type": "linear", "factor": 4.0}}))
    with pytest.raises(DFlashError, match="another RoPE than its base's"):
        described(folder).require_loadable()


def test_a_template_alone_replaces_the_bases(tuned, folder):
    assert described(folder).template == TEMPLATE
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    assert described(folder).template == "{{ messages }}"


def test_both_may_be_on_the_hub_and_the_bases_revision_is_taken(tuned, target, folder, tmp_path, monkeypatch):
    change_config(folder, base_model_name_or_path="us/base", revision="v1")
    folders = {"us/adapter": folder, "us/base@v1": target, "us/base": make_target(tmp_path / "newer", seed=2)}
    folders["us/both"] = shutil.copytree(folder, shutil.copytree(target, tmp_path / "both"), dirs_exist_ok=True)
    serve_as_hub(folders, tmp_path / "cache", monkeypatch)
    assert_loads_as("us/adapter", tuned)
    found = described("us/adapter")
    assert (found.revision, found.base_model, found.base_revision) == (COMMIT, "us/base", commit_of("v1"))
    assert found.template == TEMPLATE
    assert_loads_as("us/both", tuned)
    plain = PretrainedTarget(ModelSettings(model=str(target), trust_remote_code=True))
    assert (plain.base_model, plain.base_revision, plain.provisional_info([]).remote_code) == (None, None, False)


@pytest.mark.parametrize("auto_class", ["AutoModelForCausalLM", "AutoModelForImageTextToText"])
@pytest.mark.slow
def test_a_multimodal_base_is_loaded_in_the_class_that_was_tuned(auto_class, folder, data, tmp_path):
    tiny_model("qwen3_5").config.save_pretrained(tmp_path / "base")
    config = transformers.AutoConfig.from_pretrained(tmp_path / "base")
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path / "base")
    model = getattr(transformers, auto_class).from_pretrained(tmp_path / "base")
    tuned = tune(model, lora(target_modules="all-linear"), folder)
    model.config.save_pretrained(folder)  # as Axolotl does
    extract("run", model=folder, data=data, sample=3, store=tmp_path / "s", layers="0,1", **EXACT)
    assert_store_equals_forward_pass(open_store(tmp_path / "s"), tuned)


def test_an_fp8_base_is_dequantised_first(folder, tmp_path):
    tuned = tune(make_fp8_target(tmp_path / "base", "qwen3"), lora(), folder)
    change_config(folder, base_model_name_or_path=str(tmp_path / "base"))
    assert_loads_as(folder, tuned)


def test_a_base_in_another_quantisation_is_named(tuned, folder, tmp_path):
    base = make_target(tmp_path / "base", tokenizer=False)
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "bitsandbytes"}}))
    change_config(folder, base_model_name_or_path=str(base))
    with pytest.raises(DFlashError, match=r"base is quantised with bitsandbytes.*adapter's base_model_name_or_path"):
        described(folder).require_loadable()


def test_experts_are_adapted(folder, tmp_path):
    base = make_target(tmp_path / "base", "qwen3_moe", tokenizer=False)
    config = lora(target_modules=["v_proj", "gate_proj", "up_proj", "down_proj"])
    assert_loads_as(folder, tune(load_target(base), config, folder))


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({"peft_type": "PREFIX_TUNING"}, "is of the type PREFIX_TUNING"),
        ({"alora_invocation_tokens": [4, 5]}, "has alora_invocation_tokens"),
        ({"layer_replication": [[0, 4], [2, 6]]}, "has layer_replication"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4 had changed"),
        ({"task_type": "SEQ_CLS"}, "is for the task SEQ_CLS"),
        ({"use_future_scaling": True}, "has use_future_scaling, which peft"),
        (
            {"base_model_name_or_path": "/no/such/base"},
            "base that cannot be found .*/no/such/base: there is no such folder",
        ),
        ({"base_model_name_or_path": None}, "base that cannot be found"),
        ({"target_modules": ["v_proj"]}, r"has .*up_proj\.lora_A.*no place"),
        ({"target_modules": ["v_proj", "up_proj", "k_proj"]}, r"lacks the weight .*k_proj\.lora_A"),
        ({"target_modules": ["query"]}, "does not fit its base"),
        ({"modules_to_save": ["lm_head"]}, "does not fit its base .*lm_head"),
        ({"r": 8}, "does not fit its base .size mismatch for .*lora_A"),
    ],
)
def test_an_adapter_that_would_not_be_the_trained_one_is_refused(changes, error, tuned, folder):
    change_config(folder, **changes)
    with pytest.raises(DFlashError, match=error):
        load_model(described(folder), [CPU])


def test_a_config_that_was_edited_badly_is_named(tuned, folder):
    change_config(folder, r="4")
    with pytest.raises(DFlashError, match="its config and weights as peft saved them"):
        load_model(described(folder), [CPU])
    (folder / "adapter_config.json").write_text('{\n"r": 4,\n}')
    with pytest.raises(DFlashError, match=r"adapter_config\.json is not JSON at line 3"):
        described(folder)


def test_a_base_with_fewer_layers_and_a_pickle_are_refused(tuned, folder, tmp_path):
    change_config(folder, base_model_name_or_path=str(make_target(tmp_path / "short", num_hidden_layers=5)))
    with pytest.raises(DFlashError, match=r"layers\.5\..*no place"):
        load_model(described(folder), [CPU])
    (folder / WEIGHTS).rename(folder / "adapter_model.bin")
    with pytest.raises(DFlashError, match="a pickle is never loaded"):
        described(folder)


def test_a_merge_that_changes_the_logits_is_refused(tuned, folder, monkeypatch):
    monkeypatch.setattr(peft.tuners.lora.Linear, "merge", lambda *_, **__: None)
    with pytest.raises(DFlashError, match="once peft has merged it"):
        load_model(described(folder), [CPU])
