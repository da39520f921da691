"""`preview` and `run` say which engines can serve a drafter, from the target's config alone."""

import pytest

from support.helpers import SMALL_DRAFTER, extract, make_target, train

ALL = ["vllm", "sglang", "llama.cpp", "tensorrt-llm", "dflash", "transformers"]


@pytest.fixture
def said(monkeypatch):
    notes = []
    monkeypatch.setattr("dflash_extract.checkpoint.pretrained.note", notes.append)
    return notes


@pytest.mark.parametrize(
    ("family", "engines", "words"),
    [
        ("llama", ALL, "serve a drafter for this target: vLLM 0.36, SGLang 1.0.1, llama.cpp"),
        ("gemma2", ["dflash", "transformers"], "not known to: vLLM 0.36, SGLang 1.0.1, llama.cpp"),
        ("mamba", [], "warning: no engine is known to serve"),
    ],
)
def test_the_engines_are_named_without_the_weights(family, engines, words, data, said, tmp_path):
    model = make_target(tmp_path / "model", family)
    (model / "model.safetensors").unlink()
    assert extract.json("preview", model=model, data=data)["serving_engines"] == engines
    assert extract.json("run", model=model, data=data, store=tmp_path / "s", dry_run=True)["serving_engines"] == engines
    extract.refusal("run", model=model, data=data, store=tmp_path / "store")
    assert len(said) == 3 and all(words in each for each in said)


@pytest.mark.slow
def test_the_store_and_the_card_go_by_the_targets_class(data, tmp_path):
    config = make_target(tmp_path / "model") / "config.json"
    config.write_text(config.read_text().replace("LlamaForCausalLM", "HomeMadeForCausalLM"))
    facts = extract.json("run", model=config.parent, data=data, store=tmp_path / "store")
    assert facts["serving_engines"] == ["dflash", "transformers"]
    train("run", store=tmp_path / "store", out=tmp_path / "run", steps=1, **SMALL_DRAFTER)
    assert "is not known to give" in train.refusal("export", tmp_path / "run", out=tmp_path / "d", engine="sglang")
