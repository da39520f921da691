"""No command fetches a kernel from the Hub, by any of transformers' ways."""

import json

import pytest
import transformers
from transformers.integrations import hub_kernels
from transformers.utils.import_utils import is_flash_attn_kernel_fallback_available

from dflash_extract.checkpoint.families import without_hub_kernels
from dflash_shared import open_store
from support.forward import EXACT, assert_store_equals_forward_pass
from support.helpers import chat, extract, make_target, write_rows


@pytest.fixture
def asked(monkeypatch):
    """What transformers asked the `kernels` package for. Nothing reaches that package, or the network."""
    calls = []

    def fetch(name, **_):
        calls.append(name)
        raise FileNotFoundError(name)

    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(hub_kernels, "is_kernels_available", lambda *_: True)
    monkeypatch.setattr(hub_kernels, "get_kernel_hub", fetch, raising=False)
    monkeypatch.setattr(hub_kernels, "_kernels_kernelize", lambda *_, **__: calls.append("all layers"), raising=False)
    return calls


def test_no_command_swaps_layers_for_hub_kernels(asked, target, tmp_path):
    prompts = write_rows(tmp_path / "p.jsonl", [chat("Hi")])
    extract("generate", model=target, data=prompts, out=tmp_path / "a.jsonl", max_new_tokens=2)
    extract("run", model=target, data=tmp_path / "a.jsonl", store=tmp_path / "s")
    extract("verify", tmp_path / "s", model=target)
    assert asked == []


@pytest.mark.slow
def test_a_kernel_that_the_config_names_is_replaced_with_a_note(asked, data, tmp_path):
    file = make_target(tmp_path / "m", "phi", tokenizer=False) / "config.json"
    model = transformers.AutoModelForCausalLM.from_pretrained(file.parent, use_kernels=False)
    file.write_text(json.dumps(json.loads(file.read_text()) | {"attn_implementation": "someone/attention"}))
    notes = extract.notes("run", model=file.parent, data=data, store=tmp_path / "s", **EXACT)
    assert "names someone/attention" in notes and asked == []
    assert_store_equals_forward_pass(open_store(tmp_path / "s"), model)


def test_a_class_that_fetches_its_own_kernel_gets_none(asked, target, data, tmp_path, monkeypatch):
    post_init = transformers.LlamaForCausalLM.post_init

    def fetching(model):
        hub_kernels.get_kernel("kernels-community/own", version=1)
        post_init(model)

    monkeypatch.setattr(transformers.LlamaForCausalLM, "post_init", fetching)
    error = extract.refusal("run", model=target, data=data, store=tmp_path / "s")
    assert "needs the kernel kernels-community/own" in error and asked == []


def test_a_module_that_asks_the_kernels_package_itself_gets_none(monkeypatch):
    calls = []
    monkeypatch.setattr("kernels.get_kernel", lambda name, **_: calls.append(name))
    with without_hub_kernels():
        assert not is_flash_attn_kernel_fallback_available(2)
    assert calls == []
    assert is_flash_attn_kernel_fallback_available(2) and calls
