"""The code on a card runs as it is printed. tests/train/serving/test_llama_cpp.py runs llama.cpp's."""

import json
import re
import shlex
import shutil

import peft
import pytest
import torch
import transformers

from dflash_train.export.card import model_card
from dflash_train.run.folder import run_at
from support.cards import code_by_section
from support.helpers import SMALL_DRAFTER, VOCAB, extract, make_target, train
from support.tiny_families import tiny_model

PROMPT = torch.arange(20, 32)[None]
PACKAGE = "The dflash package"


def card_with(run, layout="dflash", **changes):
    info = run_at(run)
    info.drafter.head_dim = 64  # which vLLM can serve
    info.target = info.target.model_copy(update=changes)
    return model_card(info, info.stages(4), {}, layout)


@pytest.mark.parametrize(
    ("family", "sections"),
    [
        ("idefics3", [PACKAGE, "transformers"]),  # SmolVLM, which AutoModelForCausalLM does not load
        ("gemma4", [PACKAGE, "transformers"]),
        ("qwen3_moe", [PACKAGE, "transformers"]),
        ("qwen3_5", ["transformers"]),  # dflash cannot roll its recurrent state back
        ("qwen3_vl", [PACKAGE]),  # transformers gives the drafter its positions in three dimensions
    ],
)
@pytest.mark.slow
def test_python_is_printed_only_where_it_decodes_as_the_target_does(family, sections, data, tmp_path):
    model = tiny_model(family)
    model.save_pretrained(tmp_path / "model")
    extract("run", model=tmp_path / "model", data=data, store=tmp_path / "store", layers="0,2")
    train("run", store=tmp_path / "store", out=tmp_path / "run", steps=1, mask_token_id=3, **SMALL_DRAFTER)
    expected = model.generate(PROMPT, max_new_tokens=32, do_sample=False)
    for layout, section in {"dflash": PACKAGE, "transformers": "transformers"}.items():
        train("export", tmp_path / "run", out=tmp_path / layout, format=layout)
        card = (tmp_path / layout / "README.md").read_text()
        code = code_by_section(card, TARGET=tmp_path / "model", DRAFTER=tmp_path / layout)
        assert (section in code) == (section in sections)
        if section in code:
            names = {"input_ids": PROMPT}
            exec(code[section], names)
            assert torch.equal(names["output"], expected)


@pytest.mark.slow
def test_a_target_that_no_engine_lists_is_exported_without_commands(store_flags, tmp_path):
    extract("run", store=tmp_path / "store", **store_flags | {"model": make_target(tmp_path / "model", "mamba")})
    train("run", store=tmp_path / "store", out=tmp_path / "run", steps=1, **SMALL_DRAFTER | {"head_dim": 32})
    assert "export all the same" in train.refusal("export", tmp_path / "run", out=tmp_path / "d", engine="vllm")
    train("export", tmp_path / "run", out=tmp_path / "d")
    card = (tmp_path / "d/README.md").read_text()
    assert list(code_by_section(card)) == ["Recipe"] and "Not usable: vLLM 0.36 is not known to" in card


def test_only_a_target_with_its_own_code_is_trusted(run):
    for layout, sections in {
        "dflash": {"vLLM", "SGLang", "TensorRT-LLM", PACKAGE},
        "transformers": {"transformers"},
    }.items():
        assert "trust" not in card_with(run, layout)
        code = code_by_section(card_with(run, layout, remote_code=True))
        assert {title for title in code if re.search("trust.remote.code", code[title])} == sections


def test_tensorrt_llm_is_given_its_config_and_marked_as_not_run(run):
    card = card_with(run, model="a/b", revision="abc")
    download, write, serve = map(shlex.split, code_by_section(card)["TensorRT-LLM"].splitlines())
    config = {"decoding_type": "DFlash", "speculative_model": "DRAFTER", "max_draft_len": 3}
    assert json.loads(write[1]) == {"speculative_config": config}
    assert serve == ["trtllm-serve", download[-1], "--config", write[-1]] and "has not been run" in card


@pytest.mark.parametrize("case", ["plain", "tied head", "added tokens", "beside its base", "qwen3_5", "idefics3"])
def test_the_merged_model_is_the_adapter_on_its_base(case, run, tmp_path, monkeypatch):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    make_target(base, tie_word_embeddings=case == "tied head")
    if case in ("qwen3_5", "idefics3"):
        model = tiny_model(case)
        model.save_pretrained(base)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(base)
    if case == "added tokens":
        model.resize_token_embeddings(VOCAB + 8)
    modules = ["up_proj", "lm_head"] if case == "tied head" else ["up_proj"]
    tuned = peft.get_peft_model(model, peft.LoraConfig(target_modules=modules, init_lora_weights=False)).eval()
    if case == "beside its base":
        adapter = shutil.copytree(base, adapter)
        base = adapter
    tuned.save_pretrained(adapter, save_embedding_layers=case == "added tokens")
    (adapter / "chat_template.jinja").write_text("the adapter's")
    expected = tuned(input_ids=PROMPT).logits

    card = card_with(run, model=str(adapter), base_model=str(base), vocab_size=expected.shape[-1], tied_head=False)
    assert str(tmp_path) not in card
    code = code_by_section(card, TARGET=adapter, BASE=base)
    monkeypatch.chdir(tmp_path)
    exec(code["Serving"], {})
    merged = type(model).from_pretrained("merged")
    torch.testing.assert_close(merged(PROMPT).logits, expected, atol=1e-4, rtol=1e-4)
    assert (tmp_path / "merged/tokenizer.json").read_bytes() == (base / "tokenizer.json").read_bytes()
    assert (tmp_path / "merged/chat_template.jinja").read_text() == "the adapter's"
    engines = [title for title in code if title not in ("Serving", "Recipe")]
    assert len(engines) == 5 and all("merged" in code[each] and str(tmp_path) not in code[each] for each in engines)
