"""`bench` and a card's commands in a real llama.cpp. LLAMA_CPP names a source tree with its server in build/bin."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import transformers
import urllib3
from huggingface_hub import snapshot_download

from support.cards import code_by_section
from support.helpers import FAMILIES, REAL_MODEL, ROOT, SIZES, SMALL_DRAFTER, extract, train
from support.s3 import free_ports

TREE = os.environ.get("LLAMA_CPP")
pytestmark = [
    pytest.mark.slow,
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
    train("run", config=ROOT / "docs/examples/demo.toml", store=store, out=tmp_path / "run", steps=60, drafter=kind)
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


def tiny_export(family, data, folder, **shape):
    """The converter knows only published tokenizers, so the tiny target has a real one."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(REAL_MODEL)
    sizes = FAMILIES.get(family, SIZES) | {"vocab_size": len(tokenizer), "hidden_size": 128, "head_dim": 32}
    if family == "bamba":
        sizes |= {"attn_layer_indices": [1, 3, 5], "mamba_n_heads": 8, "mamba_d_head": 32}
    config = transformers.AutoConfig.for_model(family, **sizes | {"num_hidden_layers": 6})
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    extract("run", model=folder / "model", data=data, store=folder / "store", layers="1,3")
    train("run", store=folder / "store", out=folder / "run", steps=1, **SMALL_DRAFTER | shape)
    train("export", folder / "run", out=folder / "drafter")
    return code_by_section((folder / "drafter/README.md").read_text(), TARGET="model", DRAFTER="drafter")


def drafted_tokens(commands, folder):
    """Run the commands, and ask the server for an answer. Return None if it ends instead."""
    (port,) = free_ports(1)
    for name in ("convert_hf_to_gguf.py", "gguf-py"):
        (folder / name).symlink_to(f"{TREE}/{name}")
    path = f"{TREE}/build/bin:{Path(sys.executable).parent}:{os.environ['PATH']}"
    options = {"HOST": "127.0.0.1", "PORT": str(port), "THREADS": "1", "CTX_SIZE": "256", "N_PARALLEL": "1"}
    env = os.environ | {"PATH": path} | {f"LLAMA_ARG_{name}": value for name, value in options.items()}
    *converting, serving = commands.splitlines()
    subprocess.run(["bash", "-ec", "\n".join(converting)], cwd=folder, env=env, check=True)
    with subprocess.Popen(["bash", "-c", f"exec {serving}"], cwd=folder, env=env) as server:
        try:
            request = {"prompt": [20, 21, 22], "n_predict": 12, "temperature": 0, "ignore_eos": True}
            while server.poll() is None:
                time.sleep(0.5)
                try:
                    answer = urllib3.request("POST", f"http://127.0.0.1:{port}/completion", json=request, retries=False)
                except urllib3.exceptions.HTTPError:
                    continue
                if answer.status != 503:
                    return answer.json()["timings"]["draft_n"]
        finally:
            server.kill()
    return None


@pytest.mark.parametrize(
    ("family", "shape"),
    [
        ("qwen3_moe", {}),
        ("bamba", {}),
        ("granite", {}),
        ("mixtral", {"drafter": "lilicorr", "convolutions": True, "rank": 16}),
    ],
)
def test_the_cards_commands_serve_a_listed_target(family, shape, data, tmp_path):
    assert drafted_tokens(tiny_export(family, data, tmp_path, **shape)["llama.cpp"], tmp_path) > 0


@pytest.mark.parametrize("family", ["smollm3", "olmo2"])
def test_an_unlisted_target_has_no_commands_and_would_end_the_server(family, data, tmp_path, monkeypatch, capfd):
    assert "llama.cpp" not in tiny_export(family, data, tmp_path)
    monkeypatch.setattr("dflash_train.export.engines.why_release_lacks_it", lambda *_: None)
    train("export", tmp_path / "run", out=tmp_path / "drafter", overwrite=True)
    code = code_by_section((tmp_path / "drafter/README.md").read_text(), TARGET="model", DRAFTER="drafter")
    assert drafted_tokens(code["llama.cpp"], tmp_path) is None
    assert "layer input tensor is null" in capfd.readouterr().err
