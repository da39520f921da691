"""Extraction through vLLM, against vLLM's bare prefill and against the other engine. docs/results.md reports it.

    python tests/bench/vllm_extraction.py CORPUS.jsonl [--documents 128] [--steps 100]

Run it in vLLM's environment. While a store is extracted, a second, plain vLLM prefills each shard's documents too, in
turn. Then transformers extracts the same store, the two are compared, and the same drafter is trained on each.
Both engines run in float32, with no shared prefixes, and rates are by CPU time.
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

from dflash_extract.engines.runner import default_batch_tokens
from dflash_extract.engines.vllm.runner import VllmRunner
from dflash_extract.write.shards import PlannedShard, ShardMaker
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
        [{"prompt_token_ids": each.tolist()} for each in documents], sampling, use_tqdm=False
    )


def extract_beside_bare_prefill(flags, device):
    """Time each shard both ways, in an order that alternates. The first shard only warms the engines up."""
    engine_args = {"gpu_memory_utilization": 0.35} if device.type == "cuda" else {"enforce_eager": True}
    prefill = bare_prefill(flags["model"], device, engine_args)
    fill = ShardMaker.fill
    forward = VllmRunner.forward
    rounds = []  # each has wall and CPU seconds by name
    tokens = []

    def timed(name, work, *arguments):
        began = clocks()
        result = work(*arguments)
        rounds[-1][name] += clocks() - began
        return result

    def one_round(maker, shard):
        planned = PlannedShard(maker._part, *shard)
        documents = planned.tokens.tensor_split(planned.starts[1:].tolist())
        tokens.append(len(planned.tokens))
        rounds.append(defaultdict(float))
        ways = [("bare", prefill, documents), ("whole_shard", fill, maker, [shard])]
        with mock.patch.object(VllmRunner, "forward", lambda *arguments: timed("states_alone", forward, *arguments)):
            for way in ways if len(rounds) % 2 else reversed(ways):
                timed(*way)

    with mock.patch.object(ShardMaker, "fill", lambda maker, shards: [one_round(maker, each) for each in shards]):
        facts = extract.json("run", engine="vllm", engine_args=json.dumps(engine_args), **flags)

    result = {name: facts[name] for name in ("documents", "tokens", "kernels")}
    result |= {"timed_rounds": len(rounds) - 1, "timed_tokens": sum(tokens[1:])}
    bare = torch.stack([each["bare"] for each in rounds[1:]])  # [rounds, 2]
    for name in rounds[0]:
        seconds = torch.stack([each[name] for each in rounds[1:]])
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


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path, help="rows of input_ids and loss_mask")
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--documents", type=int, default=128, help="of the corpus")
    parser.add_argument("--shard-tokens", type=int, default=2048, help="in a round; on a GPU, give 65536")
    parser.add_argument("--steps", type=int, default=100, help="of each drafter")
    parser.add_argument("--work", type=Path, help="a new folder in which to keep the stores and runs")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        work = options.work or Path(folder)
        work.mkdir(exist_ok=True)
        data = write_rows(work / "d.jsonl", read_lines(options.corpus)[: options.documents])
        flags = {"model": options.model, "data": data, "workers": 1, "codec": "bf16", "val_fraction": 0.125}
        flags |= {"shard_tokens": options.shard_tokens, "no_share_prefixes": True}  # so that both compute every token
        print(
            json.dumps(extract_beside_bare_prefill(flags | {"store": work / "vllm"}, pick_device("auto"))), flush=True
        )

        extract("run", store=work / "transformers", **flags)
        print(json.dumps(differences(open_store(work / "vllm"), open_store(work / "transformers"))), flush=True)
        for engine in ("vllm", "transformers"):
            run = work / f"run_{engine}"
            train("run", store=work / engine, out=run, steps=options.steps, no_local_start=True, **DRAFTER)
            length = train.json("eval", run, store=work / "transformers")["acceptance_length"]
            print(json.dumps({f"acceptance_length_when_trained_on_{engine}": length}), flush=True)


if __name__ == "__main__":
    main()
