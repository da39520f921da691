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


def replayed(export, store, documents):
    members, ends = (
        [("val", each.index) for each in documents],
        store.embedding_and_head(torch.device("cpu"), torch.float32),
    )
    return replay(load_drafter(export).drafter, store, members, *ends)


def in_dflash(options, export, store, documents):
    counts = compare_with_replay(export, load_target(REAL_MODEL), store, documents)
    return dict(counts) | {
        "live": counts["tokens"] / counts["steps"],
        "replay": counts["tokens"] / counts["replay_steps"],
        "speed_up": counts["plain_seconds"] / counts["drafted_seconds"],
    }


def in_transformers(options, export, store, documents):
    target, drafter = load_target(REAL_MODEL), AutoModel.from_pretrained(export, dtype=torch.float32)
    passes, scores = (
        sum(assisted_passes(target, drafter, each) for each in documents),
        replayed(export, store, documents),
    )
    tokens = sum(each.tokens for each in scores)
    return {"same_output": len(documents), "live": tokens / passes, "replay": tokens / sum(e.steps for e in scores)}


def in_llama_cpp(options, export, store, documents):
    target = snapshot_download(REAL_MODEL, allow_patterns=["*.json", "model.safetensors", "*.txt"])
    files = options.work / "target.gguf", export / "drafter.gguf"
    for file, source in zip(files, ([target], [export, "--target-model-dir", target]), strict=True):
        if not file.exists():
            converter = options.llama_cpp / "convert_hf_to_gguf.py"
            subprocess.run([sys.executable, converter, *source, "--outtype", "f32", "--outfile", file], check=True)
    config, counts = load_drafter(export).drafter.config, {"plain": Counter(), "drafted": Counter()}
    common = ["--parallel", "1", "--threads", str(torch.get_num_threads())]
    drafting = ["-md", files[1], "--spec-type", f"draft-{config.drafter}", "--spec-draft-n-max", str(config.drafted)]
    for name, flags in (("plain", common), ("drafted", common + drafting)):
        server = Server(files[0], options.llama_cpp / "build/bin/llama-server", flags)
        server.start()
        try:
            for document in documents:
                prompt, answer = (document.tokens[mask].tolist() for mask in (~document.loss_mask, document.loss_mask))
                request = {"prompt": prompt, "n_predict": len(answer), "temperature": 0, "return_tokens": True}
                request |= {"samplers": ["top_k"], "top_k": 1, "cache_prompt": False}
                reply = urllib3.request(
                    "POST",
                    f"{server.url}/completion",
                    json=request,
                    headers={"Authorization": f"Bearer {KEY}"},
                    timeout=300,
                ).json()
                tokens, timings = len(reply["tokens"]) - 1, reply["timings"]  # the first comes with the prompt's pass
                counts[name].update(tokens=tokens, steps=tokens - timings.get("draft_n_accepted", 0))
                counts[name].update(seconds=timings["predicted_ms"] / 1000, same_output=reply["tokens"] == answer)
        finally:
            server.stop()
    scores = replayed(export, store, documents)
    return {
        "same_output": {name: own["same_output"] for name, own in counts.items()},
        "live": counts["drafted"]["tokens"] / counts["drafted"]["steps"],
        "replay": sum(each.tokens for each in scores) / sum(each.steps for each in scores),
        "tokens_per_second": {name: own["tokens"] / own["seconds"] for name, own in counts.items()},
    }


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
