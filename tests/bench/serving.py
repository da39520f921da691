"""A trained drafter in outside engines, against replay. docs/results.md reports it.

    python tests/bench/serving.py --work FOLDER --run RUN [--llama-cpp CHECKOUT] ENGINE ...

FOLDER is what data.py filled. The engines are dflash, transformers and llama.cpp. CHECKOUT is
a llama.cpp that knows DFlash, with its server in build/bin; its converter needs sentencepiece.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch
import urllib3
from huggingface_hub import snapshot_download
from transformers import AutoModel

sys.path.insert(0, str(Path(__file__).parent.parent))

from dflash_shared import open_store
from dflash_train.evaluation.replay import replay
from dflash_train.formats.loading import load_drafter
from support.helpers import REAL_MODEL, load_target, train
from support.live import assisted_passes, compare_with_replay
from support.llama import KEY, Server


def replay_totals(export, store, documents):
    """Return the tokens that replay produces over all the documents, and the passes of the target that it takes."""
    places = [("val", document.index) for document in documents]
    embedding, head = store.embedding_and_head(torch.device("cpu"), torch.float32)
    scores = replay(load_drafter(export).drafter, store, places, embedding, head)
    return sum(score.tokens for score in scores), sum(score.steps for score in scores)


def in_dflash(options, export, store, documents):
    counts = compare_with_replay(export, load_target(REAL_MODEL), store, documents)
    return dict(counts) | {
        "live": counts["tokens"] / counts["steps"],
        "replay": counts["tokens"] / counts["replay_steps"],
        "speed_up": counts["plain_seconds"] / counts["drafted_seconds"],
    }


def in_transformers(options, export, store, documents):
    target = load_target(REAL_MODEL)
    drafter = AutoModel.from_pretrained(export, dtype=torch.float32)
    # assisted_passes raises unless the output is the stored answer.
    live_passes = sum(assisted_passes(target, drafter, document) for document in documents)
    tokens, replay_passes = replay_totals(export, store, documents)
    return {"same_output": len(documents), "live": tokens / live_passes, "replay": tokens / replay_passes}


def in_llama_cpp(options, export, store, documents):
    target = snapshot_download(REAL_MODEL, allow_patterns=["*.json", "model.safetensors", "*.txt"])
    target_file = to_gguf(options.llama_cpp, [target], options.work / "target.gguf")
    drafter_file = to_gguf(options.llama_cpp, [export, "--target-model-dir", target], export / "drafter.gguf")

    config = load_drafter(export).drafter.config
    program = options.llama_cpp / "build/bin/llama-server"
    flags = ["--parallel", "1", "--threads", str(torch.get_num_threads())]
    drafting = ["-md", drafter_file, "--spec-type", f"draft-{config.drafter}"]
    drafting += ["--spec-draft-n-max", str(config.drafted)]
    totals = {
        "plain": decode_all(Server(target_file, program, flags), documents),
        "drafted": decode_all(Server(target_file, program, flags + drafting), documents),
    }

    tokens, replay_passes = replay_totals(export, store, documents)
    return {
        "same_output": {name: total["same_output"] for name, total in totals.items()},
        "live": totals["drafted"]["tokens"] / totals["drafted"]["steps"],
        "replay": tokens / replay_passes,
        "tokens_per_second": {name: total["tokens"] / total["seconds"] for name, total in totals.items()},
    }


def to_gguf(checkout, source_arguments, file):
    if not file.exists():
        converter = checkout / "convert_hf_to_gguf.py"
        command = [sys.executable, converter, *source_arguments, "--outtype", "f32", "--outfile", file]
        subprocess.run(command, check=True)
    return file


def decode_all(server, documents):
    """Have llama.cpp's server answer each document's prompt, and return its totals."""
    totals = Counter()
    server.start()
    try:
        for document in documents:
            prompt = document.tokens[~document.loss_mask].tolist()
            answer = document.tokens[document.loss_mask].tolist()
            reply = complete_greedily(server, prompt, len(answer))
            tokens = len(reply["tokens"]) - 1  # the first comes with the prompt's pass
            totals["tokens"] += tokens
            totals["steps"] += tokens - reply["timings"].get("draft_n_accepted", 0)
            totals["seconds"] += reply["timings"]["predicted_ms"] / 1000
            totals["same_output"] += reply["tokens"] == answer
    finally:
        server.stop()
    return totals


def complete_greedily(server, prompt, new_tokens):
    request = {
        "prompt": prompt,
        "n_predict": new_tokens,
        "temperature": 0,
        "samplers": ["top_k"],
        "top_k": 1,
        "return_tokens": True,
        "cache_prompt": False,
    }
    headers = {"Authorization": f"Bearer {KEY}"}
    return urllib3.request("POST", f"{server.url}/completion", json=request, headers=headers, timeout=300).json()


def main():
    engines = {"dflash": in_dflash, "transformers": in_transformers, "llama.cpp": in_llama_cpp}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("engines", nargs="+", choices=engines, metavar="ENGINE")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--run", type=Path, required=True)
    parser.add_argument("--llama-cpp", type=Path)
    parser.add_argument("--documents", type=int, default=8)
    options = parser.parse_args()
    store = open_store(options.work / "test")
    documents = [store.read("val", index, store.layers) for index in range(options.documents)]
    for name in options.engines:
        with tempfile.TemporaryDirectory() as folder:
            train("export", options.run, out=folder, engine=name)
            print(json.dumps({name: engines[name](options, Path(folder), store, documents)}), flush=True)


if __name__ == "__main__":
    main()
