"""`bench` and reduced vocabularies in a real llama.cpp. LLAMA_CPP names a source tree with its server in build/bin."""

import os
import subprocess
import sys

import pytest
from huggingface_hub import snapshot_download

from support.helpers import REAL_MODEL, ROOT, extract, train

TREE = os.environ.get("LLAMA_CPP")
pytestmark = [
    pytest.mark.skipif(not TREE, reason="needs LLAMA_CPP, a build that knows DFlash"),
    pytest.mark.timeout(900),
]


def to_gguf(file, *source):
    subprocess.run(
        [sys.executable, f"{TREE}/convert_hf_to_gguf.py", *source, "--outtype", "f16", "--outfile", file], check=True
    )
    return file


@pytest.fixture(scope="module")
def weights():
    return snapshot_download(REAL_MODEL, allow_patterns=["*.json", "model.safetensors", "*.txt"])


@pytest.fixture(scope="module")
def flags(weights, tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    data = ROOT / "docs/examples/prompts.jsonl"
    extract("generate", model=REAL_MODEL, data=data, out=folder / "answers.jsonl", max_new_tokens=32, limit=32)
    extract("run", model=REAL_MODEL, data=folder / "answers.jsonl", store=folder / "store", val_fraction=0.25)
    engine = {"engine": "llama.cpp", "engine_path": f"{TREE}/build/bin/llama-server", "engine_args": "--threads 1"}
    model = to_gguf(folder / "target.gguf", weights)
    return engine | {"store": folder / "store", "model": model, "rounds": 1, "concurrency": 1, "prompts": 8}


@pytest.mark.parametrize("kind", ["dflash", "dspark"])
def test_a_reduced_vocabulary_and_short_drafts_are_served_as_eval_scores_them(flags, weights, kind, tmp_path):
    store = flags["store"]
    train("run", config=ROOT / "docs/examples/demo.toml", store=store, out=tmp_path / "run", steps=30, drafter=kind)
    export = tmp_path / "drafter"
    train("export", tmp_path / "run", out=export, draft_vocab=48, engine="llama.cpp")
    file = to_gguf(tmp_path / "drafter.gguf", export, "--target-model-dir", weights)
    results = train.json("bench", export, engine_drafter=file, speculative_tokens="1,3", **flags)["results"]
    for row in results[1:3]:
        replayed = train.json("eval", export, store=store, limit=8, speculative_tokens=row["speculative_tokens"])
        assert 1.15 < row["acceptance_length"] == pytest.approx(replayed["acceptance_length"], rel=0.02)


@pytest.mark.parametrize("vocabulary", [{}, {"draft_vocab": 512}])
def test_untrained_shapes_load_and_draft(flags, vocabulary, tmp_path):
    flags = flags | vocabulary | {"prompts": 2, "block_size": 4, "num_draft_layers": 1, "out": tmp_path / "costs.json"}
    assert [row["method"] for row in train.json("bench", **flags)["results"]] == ["none", "untrained", "ngram"]
