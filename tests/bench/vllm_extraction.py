"""Extraction through vLLM, against vLLM's bare prefill and against the other engine. docs/results.md reports it.

    python tests/bench/vllm_extraction.py rate CORPUS.jsonl [--documents 128]
    python tests/bench/vllm_extraction.py stores CORPUS.jsonl [--documents 128] [--steps 100]

Run it in vLLM's environment. `rate` holds two engines, and gives each shard's documents to both in turn. `stores`
extracts with each engine, compares the stores, and trains the same drafter on each.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from unittest import mock

import psutil
import torch

sys.path.insert(0, str(Path(__file__).parent.parent))

from dflash_extract.target.batching import default_batch_tokens
from dflash_extract.workers.shards import ShardMaker
from dflash_shared import open_store
from dflash_shared.devices import pick_device
from support.helpers import REAL_MODEL, extract, read_lines, train, write_rows

DRAFTER = {"num_draft_layers": 2, "block_size": 8, "token_budget": 1024, "max_anchors": 64, "seed": 0}


def clocks():
    """The time, and the CPU time of this process and of those that it has started."""
    us = psutil.Process()
    cpu = sum(sum(each.cpu_times()[:2]) for each in (us, *us.children(recursive=True)))
    return torch.tensor([time.perf_counter(), cpu], dtype=torch.float64)


def bare_prefill(model, device, engine_args):
    """Start a plain vLLM, which takes no states, and return the function that gives it documents."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    import vllm

    llm = vllm.LLM(
        model,
        dtype="auto" if device.type == "cuda" else "float32",
        max_num_batched_tokens=default_batch_tokens(device.type),
        enable_prefix_caching=False,
        skip_tokenizer_init=True,
        **engine_args,
    )
    sampling = vllm.SamplingParams(max_tokens=1, temperature=0, detokenize=False)
    return lambda documents: llm.generate(
        [{"prompt_token_ids": each.tokens.tolist()} for each in documents], sampling, use_tqdm=False
    )


def rate(options, flags, device, scratch):
    """Time three ways through each shard, in an order that turns. The first shard only warms them up."""
    engine_args = json.loads(flags["engine_args"])
    prefill = bare_prefill(options.model, device, engine_args)
    fill = ShardMaker.fill
    spent = defaultdict(list)
    tokens = []

    def one_round(maker, shard, number):
        documents = maker._planned_documents(*shard)
        batches = [[each.tokens for each in batch] for batch in maker._batched(documents)]
        ways = [
            ("bare", lambda: prefill(documents)),
            ("states_only", lambda: [maker._target.forward(batch) for batch in batches]),
            ("whole_shard", lambda: fill(maker, [shard])),
        ]
        turn = number % len(ways)
        for name, work in ways[turn:] + ways[:turn]:
            began = clocks()
            work()
            spent[name].append(clocks() - began)
        tokens.append(sum(each.length for each in documents))

    def in_rounds(maker, shards):
        for number, shard in enumerate(shards):
            one_round(maker, shard, number)

    with mock.patch.object(ShardMaker, "fill", in_rounds):
        flags |= {"engine": "vllm", "val_fraction": 0, "shard_tokens": options.shard_tokens}
        kernels = extract.json("run", store=scratch / "s", **flags)["kernels"]

    result = {"vllm": kernels["engine_version"], "rounds": len(tokens) - 1, "tokens": sum(tokens[1:])}
    bare = torch.stack(spent["bare"][1:])  # [rounds, 2]
    for name, rounds in spent.items():
        seconds = torch.stack(rounds[1:])
        result[name] = {
            "wall_and_cpu_seconds": seconds.sum(0).tolist(),
            "share_of_bare_rate_by_wall_and_cpu": (bare.sum(0) / seconds.sum(0)).tolist(),
            "share_by_cpu_in_each_round": (bare / seconds)[:, 1].round(decimals=3).tolist(),
        }
    return result


def differences(ours, theirs):
    errors, equal, same_tokens, gaps = [], [], [], []
    for one, other in zip(ours.documents(), theirs.documents(), strict=True):
        assert torch.equal(one.tokens, other.tokens)
        errors.append(((one.hidden - other.hidden).float().norm(dim=-1) / other.hidden.float().norm(dim=-1)).flatten())
        equal.append((one.hidden == other.hidden).float().mean(-1).flatten())
        taught = one.loss_mask[1:].nonzero()[:, 0]
        same_tokens.append((one.teacher_ids[taught].sort().values == other.teacher_ids[taught].sort().values).all(1))
        gaps.append((one.teacher_logprobs[taught].float() - other.teacher_logprobs[taught].float()).abs().flatten())
    return {
        "vectors": len(torch.cat(errors)),
        "largest_error_of_a_vector": torch.cat(errors).max().item(),
        "mean_error_of_a_vector": torch.cat(errors).mean().item(),
        "share_of_values_equal": torch.cat(equal).mean().item(),
        "teacher_rows": len(torch.cat(same_tokens)),
        "teacher_rows_with_other_tokens": int((~torch.cat(same_tokens)).sum()),
        "largest_logprob_gap": torch.cat(gaps).max().item(),
    }


def stores(options, flags, device, scratch):
    flags |= {"codec": "bf16", "val_fraction": 0.125}
    engine_args = flags.pop("engine_args")
    facts = extract.json("run", store=scratch / "vllm", engine="vllm", engine_args=engine_args, **flags)
    extract("run", store=scratch / "transformers", **flags)
    result = {name: facts[name] for name in ("documents", "tokens", "kernels")}
    result |= differences(open_store(scratch / "vllm"), open_store(scratch / "transformers"))
    for engine in ("vllm", "transformers"):
        run = scratch / f"run_{engine}"
        train("run", store=scratch / engine, out=run, steps=options.steps, **DRAFTER)
        result[f"drafter_of_{engine}"] = train.json("eval", run, store=scratch / "transformers")["acceptance_length"]
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=["rate", "stores"])
    parser.add_argument("corpus", type=Path, help="rows of input_ids and loss_mask")
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--documents", type=int, default=128, help="of the corpus")
    parser.add_argument("--shard-tokens", type=int, default=4096, help="in a round of `rate`")
    parser.add_argument("--steps", type=int, default=100, help="of each drafter of `stores`")
    options = parser.parse_args()

    device = pick_device("auto")
    engine_args = {"gpu_memory_utilization": 0.35} if device.type == "cuda" else {"enforce_eager": True}
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        data = write_rows(scratch / "d.jsonl", read_lines(options.corpus)[: options.documents])
        flags = {"model": options.model, "data": data, "workers": 1, "engine_args": json.dumps(engine_args)}
        measure = {"rate": rate, "stores": stores}[options.measure]
        print(json.dumps(measure(options, flags, device, scratch)))


if __name__ == "__main__":
    main()
