"""Extraction against a bare batched forward pass that computes the same outputs. docs/results.md reports it.

    python tests/bench/extraction.py [--corpus CORPUS.jsonl]

With a corpus, SmolLM2 on its start. Without, for a GPU: random tokens and a random Qwen3 of 1.7B parameters.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

sys.path.insert(0, str(Path(__file__).parent.parent))

from store import random_rows, seconds

from dflash_extract.plan import anchor_layers, padded_batches
from dflash_extract.shards import ShardMaker
from dflash_shared.devices import pick_device
from helpers import REAL_MODEL, extract, read_lines, write_rows


def random_target(folder, device):
    sizes = {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28, "tie_word_embeddings": True}
    config = transformers.Qwen3Config(num_attention_heads=16, num_key_value_heads=8, **sizes)
    with device:
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


def measure(name, data, device, scratch):
    rows, on_gpu = read_lines(data), device.type == "cuda"
    lengths, batch_tokens = [len(row["input_ids"]) for row in rows], 16384 if on_gpu else 2048
    groups = list(padded_batches(lengths, batch_tokens))
    flags = {"model": name, "device": device, "workers": 1, "batch_tokens": batch_tokens}
    extract("run", data=write_rows(scratch / "one.jsonl", rows[:1]), store=scratch / "warm", **flags)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="auto" if on_gpu else torch.float32).to(
        device
    )
    layers = anchor_layers(None, model.config.num_hidden_layers)

    @torch.inference_mode()
    def bare():
        for group in groups:
            tokens, mask = (
                pad_sequence([torch.tensor(rows[n][key]) for n in group], True).to(device)
                for key in ("input_ids", "loss_mask")
            )
            output = model.model(tokens, output_hidden_states=True, use_cache=False)
            torch.stack([output.hidden_states[layer + 1] for layer in layers], 2).bfloat16()
            for chunk in output.last_hidden_state[:, :-1][mask[:, 1:].bool()].split(2048 if on_gpu else 512):
                model.lm_head(chunk).float().log_softmax(1).topk(32).indices.cpu()

    fill, filling = ShardMaker.fill, []

    def ours():
        with mock.patch.object(ShardMaker, "fill", lambda *given: filling.append(seconds(lambda: fill(*given)))):
            extract("run", data=data, store=scratch / f"s{len(filling)}", **flags)

    before, first, second, after = map(seconds, (bare, ours, ours, bare))
    return {
        "tokens": sum(lengths),
        "bare_seconds": [before, after],
        "shard_seconds": filling,  # reading tokens, the forward pass, the teacher, encoding, writing and committing
        "whole_command_seconds": [first, second],  # also loading, tokenising, statistics and the target's tables
        "shards_share_of_bare_rate": (before + after) / sum(filling),
        "whole_share_of_bare_rate": (before + after) / (first + second),
        "padding": 1 - sum(lengths) / sum(len(group) * lengths[group[0]] for group in groups),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--corpus", type=Path)
    parser.add_argument("--documents", type=int, default=200)
    options, device = parser.parse_args(), pick_device("auto")
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        if options.corpus:
            name, data = REAL_MODEL, write_rows(scratch / "d.jsonl", read_lines(options.corpus)[: options.documents])
        else:
            name, data = random_target(scratch / "m", device), random_rows(scratch / "d.jsonl", options.documents, 1800)
        print(json.dumps(measure(name, data, device, scratch)))


if __name__ == "__main__":
    main()
