"""What sharing prefixes saves on agent traffic, and what it costs on other data. docs/results.md reports it.

    python tests/bench/prefixes.py [--conversations 200] [--real]

Conversations of 20 turns follow one system prompt of about 1,000 tokens, in Qwen3's template. The target is a tiny
random hybrid with SmolLM2's tokenizer, or with --real SmolLM2 itself. Times are CPU seconds of the whole command.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

sys.path.insert(0, str(Path(__file__).parent.parent))

from dflash_shared import open_store
from support.forward import own_forward_pass
from support.helpers import REAL_MODEL, chat, extract, load_target, make_target, write_rows
from support.templates import FOLDER

TURNS = 20
WORDS = "the a of to and in that it with for on was as at by from we you they have not this but had one all".split()  # noqa: SIM905
UNSHARED_ROUNDS = 3


def agent_rows(conversations):
    rng = random.Random(0)

    def words(count):
        return " ".join(rng.choices(WORDS, k=count))

    system = {"role": "system", "content": words(1000)}
    turns = ([words(count) for count in (12, 24) * TURNS] for _ in range(conversations))
    return [{"messages": [system, *chat(*texts)["messages"]]} for texts in turns]


def unrelated_rows(count):
    rng = random.Random(0)
    lengths = [rng.randint(100, 500) for _ in range(count)]
    return [
        {"input_ids": rng.choices(range(100, 40_000), k=n), "loss_mask": [0] * 60 + [1] * (n - 60)} for n in lengths
    ]


def tiny_target(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(REAL_MODEL)
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 8192, "num_hidden_layers": 4}
    make_target(folder, "qwen3_5_text", tokenizer=False, num_attention_heads=2, num_key_value_heads=1, **sizes)
    tokenizer.save_pretrained(folder)
    return folder


def timed_run(**flags):
    began = time.process_time()
    facts = extract.json("run", **flags)
    return facts | {"seconds": time.process_time() - began}


def distinct_tokens(store):
    """Count the nodes of the documents' trie."""
    nodes = {}
    for document in store:
        node = 0
        for token in document.tokens.tolist():
            node = nodes.setdefault((node, token), len(nodes) + 1)
    return len(nodes)


def largest_error(store, model):
    """Of a validation document's states, which are exact, against its own forward pass."""
    errors = []
    for document in store.documents("val")[:TURNS:5]:
        expected = own_forward_pass(model, document.tokens, store.layers).hidden
        lengths = expected.norm(dim=-1).clamp(min=1e-12)  # a random target's padding token has no state at first
        errors.append(((document.hidden - expected).norm(dim=-1) / lengths).max().item())
    return torch.tensor(errors).max().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--conversations", type=int, default=200)
    parser.add_argument("--real", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)

    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        model = REAL_MODEL if options.real else tiny_target(work / "target")
        flags = {"model": model, "device": "cpu", "tokenise_workers": 1, "chat_template": FOLDER / "qwen3.jinja"}
        if not options.real:
            flags["layers"] = "0,1,2"

        data = write_rows(work / "unrelated.jsonl", unrelated_rows(8 if options.real else 100))
        seconds = {"share_prefixes": [], "no_share_prefixes": []}
        for number in range(UNSHARED_ROUNDS):
            for flag, times in seconds.items():
                times.append(timed_run(data=data, store=work / f"{flag}{number}", **flags, **{flag: True})["seconds"])
        fastest_with, fastest_without = map(min, seconds.values())
        print(json.dumps({"nothing_shared": seconds, "ratio_of_fastest": fastest_with / fastest_without}), flush=True)

        flags["data"] = write_rows(work / "agent.jsonl", agent_rows(options.conversations))
        shared = timed_run(store=work / "shared", **flags)
        apart = timed_run(store=work / "apart", no_share_prefixes=True, **flags)
        store = open_store(work / "shared")
        result = {name: shared[name] for name in ("documents", "tokens", "stored_tokens", "supervised_tokens")}
        result["distinct_tokens"] = distinct_tokens(store)
        for key in ("seconds", "bytes_per_token"):
            result[key] = {"shared": shared[key], "apart": apart[key], "ratio": apart[key] / shared[key]}
        result["state_bytes_per_stored_token"] = [each["state_bytes_per_token"] for each in (shared, apart)]
        result["largest_error_of_a_vector"] = largest_error(store, load_target(model))
        print(json.dumps(result))


if __name__ == "__main__":
    main()
