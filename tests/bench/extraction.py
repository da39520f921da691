"""Extraction against a bare batched forward pass that computes the same outputs.

    python tests/bench/extraction.py [--small | --corpus CORPUS.jsonl] [--no-compile] [--no-pack]

By default, for an 80 GB GPU and with no network: two shards of random tokens, through Qwen3.6-27B's shapes with
random weights. --small rehearses that on a CPU. With a corpus, SmolLM2 runs on its start.
"""

import argparse
import json
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import torch
import transformers
from safetensors.torch import save_file
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pad_sequence

sys.path.insert(0, str(Path(__file__).parent.parent))

from recipe_target import BFLOAT16_RATE, SHARD_TOKENS, layer_flops, recipe_config, recipe_lengths, supervised
from store import seconds

from dflash_extract.checkpoint import loading
from dflash_extract.engines.batching import padded_batches
from dflash_extract.engines.runner import default_batch_tokens
from dflash_extract.plan.request import anchor_layers
from dflash_extract.write.shards import ShardMaker
from dflash_shared import open_store
from dflash_shared.devices import pick_device
from support.helpers import REAL_MODEL, extract, read_lines, write_rows

ROUNDING = 0.2  # other kernels move a state by about 0.1 through 64 layers of bfloat16, and a leak by about 1
SMALL = {"vocab_size": 1024, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 8}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
SMALL |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 16}
SMALL |= {"linear_value_head_dim": 16}


def random_weights(config, device):
    """Made on the device: 54 GB would take minutes to write and to load. Each call gives the same ones."""
    torch.manual_seed(0)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return model.eval().requires_grad_(False)


def random_rows(vocab_size, shrink):
    generator = torch.Generator().manual_seed(0)
    lengths = [max(2, length // shrink) for shard in recipe_lengths(2) for length in shard]
    rows = []
    for length in lengths:
        tokens = torch.randint(4, vocab_size, (length,), generator=generator)
        rows.append({"input_ids": tokens.tolist(), "loss_mask": supervised(length).int().tolist()})
    return rows


@torch.inference_mode()
def bare_seconds(model, rows, device):
    """Time transformers' own layers on padded rows, taking the anchor layers' states and the top 32 tokens."""
    layers = anchor_layers(None, model.config.num_hidden_layers)
    groups = padded_batches([len(row["input_ids"]) for row in rows], default_batch_tokens(device.type))

    def run(groups):
        for group in groups:
            tokens = pad_sequence([torch.tensor(rows[n]["input_ids"]) for n in group], True).to(device)
            mask = pad_sequence([torch.tensor(rows[n]["loss_mask"]) for n in group], True).to(device)
            output = model.model(tokens, output_hidden_states=True, use_cache=False)
            torch.stack([output.hidden_states[layer + 1] for layer in layers], 2).bfloat16()
            for chunk in output.last_hidden_state[:, :-1][mask[:, 1:].bool()].split(512):
                model.lm_head(chunk).float().log_softmax(1).topk(32).indices.cpu()

    # Without cuDNN's attention, whose planning of each new shape would be counted against it.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        run(groups[:1])  # kernels are tuned on first use
        return seconds(lambda: run(groups))


@torch.inference_mode()
def own_states(model, row, device):
    """The anchor layers' outputs `[tokens, layers, width]`, from transformers' own layers on one document."""
    outputs = model.model(torch.tensor([row["input_ids"]], device=device), output_hidden_states=True, use_cache=False)
    layers = anchor_layers(None, model.config.num_hidden_layers)
    return torch.stack([outputs.hidden_states[layer + 1][0] for layer in layers], 1).float().cpu()


def error(states, expected):
    """That of the worst layer, as a share of its length."""
    return ((states - expected).norm(dim=(0, 2)) / expected.norm(dim=(0, 2))).max().item()


def our_seconds(flags):
    """Time the whole command, and its shards alone. One shard runs beforehand, to compile the teacher and the codec."""
    fill = ShardMaker.fill
    result = {}

    def timed_fill(maker, shards):
        shards = list(shards)
        result["warming_seconds"] = seconds(lambda: warm(maker, shards[0]))
        result["shard_seconds"] = seconds(lambda: fill(maker, shards))

    def warm(maker, shard):
        with mock.patch.object(maker, "_advance"):
            _, collector = maker.compute(*shard)
            collector.arrays()

    with mock.patch.object(ShardMaker, "fill", timed_fill):
        whole = seconds(lambda: result.update(kernels=extract.json("run", **flags)["kernels"]))
    return result | {"whole_command_seconds": whole - result["warming_seconds"]}


def measure(options, device, scratch, stack):
    flags = {"store": scratch / "s", "device": device, "workers": 1, "val_fraction": 0}
    flags |= {name: True for name in ("no_compile", "no_pack") if getattr(options, name)}
    if options.corpus:
        rows = read_lines(options.corpus)[: options.documents]
        flags["model"] = REAL_MODEL
        dtype = "auto" if device.type == "cuda" else torch.float32
        model = transformers.AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=dtype, use_kernels=False).to(device)
    else:
        config = recipe_config(**SMALL) if options.small else recipe_config()
        shrink = 32 if options.small else 1  # documents and shards are this many times shorter
        rows = random_rows(config.vocab_size, shrink)
        model = random_weights(config, device)
        flags |= {"model": scratch / "m", "shard_tokens": SHARD_TOKENS // shrink}
        config.save_pretrained(scratch / "m")
        save_file({"fingerprinted": torch.zeros(1)}, scratch / "m/model.safetensors")
        stack.enter_context(mock.patch.object(loading, "load_model", return_value=model))
    tokens = sum(len(row["input_ids"]) for row in rows)
    bare = bare_seconds(model, rows, device)  # first, since extraction changes the model's layers
    by_length = sorted(range(len(rows)), key=lambda number: len(rows[number]["input_ids"]))
    expected = {number: own_states(model, rows[number], device) for number in (by_length[0], by_length[-1])}
    ours = our_seconds(flags | {"data": write_rows(scratch / "d.jsonl", rows)})
    store = open_store(flags["store"])
    ours["state_error"] = max(error(store[number].hidden, states) for number, states in expected.items())
    codec = store[0].codec
    ours["codec_error"] = max(error(codec.decode(codec.encode(states)), states) for states in expected.values())
    result = {"tokens": tokens, "bare_seconds": bare, **ours, "shards_share_of_bare_rate": bare / ours["shard_seconds"]}
    result["seconds_for_65536_tokens"] = ours["shard_seconds"] * SHARD_TOKENS / tokens
    if device.type == "cuda":
        result["times_the_h100_ideal"] = ours["shard_seconds"] / (layer_flops(model.config) * tokens / BFLOAT16_RATE)
        result["peak_memory_bytes"] = torch.cuda.max_memory_allocated()
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--corpus", type=Path)
    parser.add_argument("--documents", type=int, default=200, help="of the corpus")
    parser.add_argument("--no-compile", action="store_true")
    parser.add_argument("--no-pack", action="store_true")
    options = parser.parse_args()
    device = pick_device("auto")
    if not options.small and not options.corpus and device.type != "cuda":
        parser.error("the full size needs a GPU; give --small or --corpus")
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        result = measure(options, device, Path(folder), stack)
    print(json.dumps(result))
    if not result["state_error"] < result["codec_error"] + ROUNDING:
        sys.exit("the stored states differ from the model's own by more than the codec and rounding explain")


if __name__ == "__main__":
    main()
