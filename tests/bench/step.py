"""A training step beside SpecForge's and speculators'. docs/results.md reports it.

    python tests/bench/step.py [--profile] [--precision float32] SHAPE ... [--trainers NAME[:eager] ...]

All take the same drafter, documents and number of anchors, each in a process of its own, and all are compiled unless
`:eager` follows the name. A bare name has that trainer's defaults. With `-equal`, all do the same work: cross-entropy
over the whole vocabulary, decay weights and AdamW. Ours reads, decodes and noises its rows; the peers get theirs ready.

`large/8` is the published Qwen3.6-27B drafter with its hidden sizes, heads, vocabulary, sampled softmax, window,
sequence length and anchors divided by 8. Its depth, block size, head size and 8 sequences a step are unchanged. The
trainers take a step each in turn. Seconds are medians, and a ratio is the median over those pairs of steps.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parent.parent))

from bench import peers
from bench.synthetic import synthetic_store
from dflash_shared import open_store
from dflash_shared.devices import pick_device
from dflash_train.data.batches import Batches, prefetch
from dflash_train.run.resolve import resolve
from dflash_train.runtime.devices import compute_dtype
from dflash_train.settings import SMALL_HIDDEN_SIZE, TrainSettings, defaults_for
from dflash_train.training.estimate import estimate, peak_flops, peak_memory
from dflash_train.training.step import Trainer

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
WARM, TIMED = 2, 6


def qwen_27b(divisor):
    """The published drafter for Qwen3.6-27B, with all sizes but depth, block and head size divided."""
    sizes = {"intermediate_size": 17408, "num_heads": 32, "num_kv_heads": 8, "sliding_window": 2048}
    sizes |= {name: defaults_for(SMALL_HIDDEN_SIZE)[name] for name in ("token_budget", "max_anchors", "train_vocab")}
    fixed = {"num_draft_layers": 5, "sliding_layers": 4, "block_size": 16, "head_dim": 128, "rows_per_step": 8}
    store = {"width": 5120 // divisor, "vocab": 248320 // divisor, "length": 2048 // divisor}
    return store, fixed | {name: size // divisor for name, size in sizes.items()}


SMALL = {"num_draft_layers": 2, "block_size": 8, "intermediate_size": 1536, "token_budget": 1000, "max_anchors": 160}
# SpecForge publishes 225 ms for this on two H200s, where each takes two of the step's four rows.
PEER = {"intermediate_size": 9728, "num_heads": 32, "num_kv_heads": 8, "token_budget": 4096, "rows_per_step": 2}
SHAPES = {
    "small": ({"width": 576, "vocab": 49152, "length": 200}, SMALL),
    "large": qwen_27b(1),
    "large/8": qwen_27b(8),
    "published": ({"width": 2560, "vocab": 151936, "length": 4096}, PEER),
}
OURS = {
    "ours": {},
    "ours-float8": {"precision": "float8"},
    "ours-equal": {"loss": "ce", "optimizer": "adamw", "weighting": "decay", "train_vocab": 0},
    **{f"ours-{kind}": {"drafter": kind} for kind in ("dspark", "dflash2", "lilicorr", "dspine")},
}
PEERS = {
    "specforge": peers.SpecForge,
    "specforge-equal": partial(peers.SpecForge, recompute=False),
    "speculators": peers.Speculators,
    "speculators-equal": partial(peers.Speculators, dpace=False, optimizer="adamw"),
}


def now():
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def measure(name, path, flags, profile):
    """Yields each step's seconds, and then a dict of the other figures."""
    name, _, mode = name.partition(":")
    device, store = pick_device(DEVICE.type), open_store(path)  # which also tunes the allocator, for all alike
    flags = {"store": path, "out": "unused", "steps": 100, "compile": not mode} | flags | OURS.get(name, {})
    settings = resolve(TrainSettings(**flags), store)
    steps, result = range(1, WARM + TIMED + 1), {"waited": 0.0}
    load = Batches(store, settings)
    if name in OURS:
        trainer = Trainer(store, settings, device)
        # The run goes on beyond the timed steps, so that each of them has a step read beside it.
        queue = prefetch(Batches(store, settings, device=device), range(1, 100), settings.prefetch)
        for step in steps:
            began = now()
            fetched = next(queue)
            trainer.step(step, fetched.value)
            result["waited"] += fetched.waited * (step > WARM)
            yield now() - began
        queue.close()
        if profile:
            result["profile"] = profile_of(lambda: trainer.step(99, load(99)))
        blocks = sum(len(row.blocks.anchors) for step in steps[WARM:] for row in load(step))
        result["flops"] = blocks * estimate(store, settings, device, 1)["flops_per_block"]
    else:
        peer = PEERS[name](store, settings, device, compiled=not mode)
        for step in steps:
            inputs = [peer.inputs(row.mapped(lambda tensor: tensor.to(device))) for row in load(step)]
            began = now()
            peer.step(inputs, 1e-5)
            yield now() - began
    result["peak"] = peak_memory(device)
    yield result | {"rate": peak_flops(device, compute_dtype(device, settings.precision))}


_measurements = {}


def advance(name, *arguments):
    """In a trainer's own process: the next thing that its measurement yields."""
    if name not in _measurements:
        _measurements[name] = measure(name, *arguments)
    return next(_measurements[name])


def in_turns(names, shape, *arguments):
    """Each trainer's figures. They take a step each in turn, so that a busy spell of the machine slows all alike."""
    yielded = {name: [] for name in names}
    with ExitStack() as stack:
        pools = {name: stack.enter_context(new_process()) for name in names}
        for name in names * (WARM + TIMED + 1):
            try:
                if name in yielded:
                    yielded[name].append(pools[name].submit(advance, name, *arguments).result())
            except Exception as error:  # the others' figures are still wanted
                print(json.dumps({"shape": shape, "trainer": name, "failed": repr(error)[:500]}), flush=True)
                del yielded[name]
    return {name: own[-1] | {"seconds": own[WARM:-1]} for name, own in yielded.items()}


def profile_of(step):
    with torch.profiler.profile() as profiler:
        step()
    key = "self_device_time_total" if DEVICE.type == "cuda" else "self_cpu_time_total"
    times = {each.key: getattr(each, key) for each in profiler.key_averages() if each.device_type.name == "CPU"}
    return {name: round(times[name] / sum(times.values()), 3) for name in sorted(times, key=times.get)[:-13:-1]}


def new_process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def summary(run, peers_runs):
    """A ratio is the median over pairs of steps on the same rows."""
    steps = run["seconds"]
    line = {"step_seconds": statistics.median(steps), "fastest_and_slowest": [min(steps), max(steps)]}
    line["peak_mb"] = round(run["peak"] / 1e6)
    if "flops" in run:
        line |= {"gflops": run["flops"] / sum(steps) / 1e9, "peak_gflops": run["rate"] / 1e9}
        line |= {"waiting": run["waited"] / sum(steps), "profile": run.get("profile")}
        for name, theirs in peers_runs.items():
            ratios = [peer / step for peer, step in zip(theirs["seconds"], steps, strict=True)]
            line[f"times_{name}"] = statistics.median(ratios)
    return line


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="+", choices=SHAPES, metavar="SHAPE", help=", ".join(SHAPES))
    parser.add_argument("--precision", default="bfloat16", choices=["bfloat16", "float32"])
    parser.add_argument("--profile", action="store_true")
    parser.add_argument(
        "--trainers", nargs="+", default=["specforge", "speculators", "ours"], help=", ".join(OURS | PEERS)
    )
    options = parser.parse_args()
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    for shape in options.shapes:
        sizes, flags = SHAPES[shape]
        flags = flags | {"precision": options.precision}
        with tempfile.TemporaryDirectory() as folder:
            # In a process of its own, since a child's peak memory starts at its parent's.
            with new_process() as pool:
                made = {"layers": 5, "codec": "int4", "shards": 2, "documents_per_shard": 20, "top_k": 32}
                path = pool.submit(synthetic_store, Path(folder), **made, **sizes).result()
            # A GPU has the memory for only one at a time, so name the peers first.
            groups = [[name] for name in options.trainers] if DEVICE.type == "cuda" else [options.trainers]
            peers_runs = {}
            for names in groups:
                runs = in_turns(names, shape, path, flags, options.profile)
                peers_runs |= {name: run for name, run in runs.items() if "flops" not in run}
                for name, run in runs.items():
                    print(json.dumps({"shape": shape, "trainer": name} | summary(run, peers_runs)), flush=True)


if __name__ == "__main__":
    main()
