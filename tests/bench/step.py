"""A training step beside SpecForge's and speculators'. docs/results.md reports it.

    python tests/bench/step.py [--profile] SHAPE ...

All take the same drafter, documents, anchors, cross-entropy, fused AdamW and precision, each in a process
of its own. Ours reads, decodes and noises its rows; the others get theirs ready on the device. `ours-quarter`
alone trains against a quarter of the vocabulary, and `ours-mkl` leaves a CPU's products to the peers' library.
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
from pathlib import Path
from unittest import mock

import torch

sys.path.insert(0, str(Path(__file__).parent.parent))

import peers
from synthetic import synthetic_store

from dflash_shared import open_store
from dflash_shared.devices import pick_device
from dflash_train.data import batches
from dflash_train.data.prefetch import prefetch
from dflash_train.drafter.flops import row_flops
from dflash_train.runtime.precision import compute_dtype
from dflash_train.settings import TrainSettings
from dflash_train.training.resolve import drafter_config, resolve
from dflash_train.training.step import Trainer
from dflash_train.training.usage import measured_flops, peak_memory

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
WARM, TIMED = (2, 12) if DEVICE.type == "cuda" else (2, 8)


def qwen_27b(divisor):
    """The published drafter for Qwen3.6-27B, with all sizes but depth, block and head size divided."""
    sizes = {"intermediate_size": 17408, "num_heads": 32, "num_kv_heads": 8, "sliding_window": 2048}
    sizes |= {"token_budget": 8192, "max_anchors": 512}
    fixed = {"num_draft_layers": 5, "sliding_layers": 4, "block_size": 16, "head_dim": 128}
    store = {"width": 5120 // divisor, "vocab": 248320 // divisor, "length": 2048 // divisor}
    return store, fixed | {name: size // divisor for name, size in sizes.items()}


SMALL = {"num_draft_layers": 2, "block_size": 8, "intermediate_size": 1536, "token_budget": 1000, "max_anchors": 160}
SUCCESSORS = ("dspark", "dflash2", "lilicorr")
SHAPES = {
    "small": ({"width": 576, "vocab": 49152, "length": 200}, SMALL),
    "large": qwen_27b(1),
    "large-muon": (qwen_27b(1)[0], qwen_27b(1)[1] | {"optimizer": "muon", "rows_per_step": 8}),  # ours alone
    "large/8": qwen_27b(8),
    "large/8-muon": (qwen_27b(8)[0], qwen_27b(8)[1] | {"optimizer": "muon"}),  # ours alone
    "large/8-compiled": (qwen_27b(8)[0], qwen_27b(8)[1] | {"compile": True}),
}
SHAPES |= {f"small-{kind}": (SHAPES["small"][0], SMALL | {"drafter": kind}) for kind in SUCCESSORS}  # ours alone
SHAPES["small-lilicorr-conv"] = (SHAPES["small"][0], SMALL | {"drafter": "lilicorr", "convolutions": True})


def even_anchors(documents, max_anchors, seed, step):
    """As many in each document, so that SpecForge has no padding, and none that speculators would leave out."""
    generator = torch.Generator().manual_seed(step)
    count = max_anchors // len(documents)
    return [torch.randperm(len(each.tokens) - 16, generator=generator)[:count].sort().values for each in documents]


def now():
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def measure(name, path, flags, profile):
    """Yields each step's seconds, and then a dict of the other figures."""
    if name == "ours-quarter":
        flags = flags | {"train_vocab": open_store(path).manifest.target.vocab_size // 4}
    if name == "ours-mkl":
        torch.backends.mkldnn.enabled = False
    if name == "speculators" and DEVICE.type == "cpu":
        torch._dynamo.config.disable = True
    device, store = pick_device(DEVICE.type), open_store(path)  # which also tunes the allocator, for all alike
    fixed = {"store": path, "out": "unused", "steps": 100, "loss": "ce", "optimizer": "adamw", "weighting": "decay"}
    settings = resolve(TrainSettings(**fixed | {"rows_per_step": 1, "train_vocab": 0} | flags), store)
    steps, result = range(1, WARM + TIMED + 1), {"waited": 0.0}
    with mock.patch.object(batches, "sample_anchors", even_anchors):
        load = batches.Batches(store, settings)
        if name.startswith("ours"):
            trainer = Trainer(store, settings, device)
            # The run goes on beyond the timed steps, so that each of them has a step read beside it.
            queue = prefetch(batches.Batches(store, settings, device=device), range(1, 100), settings.prefetch)
            for step in steps:
                began = now()
                fetched = next(queue)
                trainer.step(step, fetched.value)
                result["waited"] += fetched.waited * (step > WARM)
                yield now() - began
            queue.close()
        else:
            kind = {"specforge": peers.SpecForge, "speculators": peers.Speculators}[name]
            peer = kind(store, settings, drafter_config(settings, store.manifest.target), DEVICE)
            optimizer = torch.optim.AdamW(peer.parameters, 1e-5, fused=True)
            for step in steps:
                loss = peer.loss_of(*load(step))
                began = now()
                peers.optimise(peer.parameters, optimizer, loss())
                yield now() - began
        result["peak"] = peak_memory(device)
        if profile and name == "ours":
            result["profile"] = profile_of(lambda: trainer.step(99, load(99)))
        rows = [row for step in steps[WARM:] for row in load(step)]
    config = drafter_config(settings, store.manifest.target)
    counts = {"slots": sum(len(row.label_places) for row in rows), "flops": sum(row_flops(row, config) for row in rows)}
    yield result | counts | {"rate": measured_flops(device, compute_dtype(device))}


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


def summary(own, peers_runs, rate):
    """own: a trainer's runs. peers_runs: each peer's. A ratio is the median over pairs of steps on the same rows."""
    steps = [each for run in own for each in run["seconds"]]
    slots, flops, waited = (sum(run[key] for run in own) for key in ("slots", "flops", "waited"))
    line = {
        "step_seconds": statistics.median(steps),
        "fastest_and_slowest": [min(steps), max(steps)],
        "slots_per_second": slots / sum(steps),
        "gflops": flops / sum(steps) / 1e9,
        "matmul_gflops": rate / 1e9,
        "share": flops / sum(steps) / rate,
        "peak_mb": max(run["peak"] for run in own) / 1e6,
        "waiting": waited / sum(steps),
    }
    for name, runs in peers_runs.items():
        theirs = [each for run in runs for each in run["seconds"]]
        line[f"times_{name}"] = statistics.median(peer / step for peer, step in zip(theirs, steps, strict=False))
    return line | {"profile": own[-1].get("profile")}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="+", choices=SHAPES, metavar="SHAPE", help=", ".join(SHAPES))
    parser.add_argument("--rounds", type=int, default=1, help="times that all start anew")
    parser.add_argument("--profile", action="store_true")
    parser.add_argument("--trainers", nargs="+", default=["ours", "ours-quarter", "specforge", "speculators"])
    options = parser.parse_args()
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    for shape in options.shapes:
        sizes, flags = SHAPES[shape]
        with tempfile.TemporaryDirectory() as folder:
            # In a process of its own, since a child's peak memory starts at its parent's.
            with new_process() as pool:
                made = {"layers": 5, "codec": "int4", "shards": 2, "documents_per_shard": 20}
                path = pool.submit(synthetic_store, Path(folder), **made, **sizes).result()
            # A GPU has the memory for only one at a time.
            groups = [[name] for name in options.trainers] if DEVICE.type == "cuda" else [options.trainers]
            runs = {}
            for names in groups * options.rounds:
                for name, run in in_turns(names, shape, path, flags, options.profile).items():
                    runs.setdefault(name, []).append(run)
        rates = [run["rate"] for own in runs.values() for run in own]
        peers_runs = {name: own for name, own in runs.items() if not name.startswith("ours")}
        for name, own in runs.items():
            print(json.dumps({"shape": shape, "trainer": name} | summary(own, peers_runs, max(rates))), flush=True)


if __name__ == "__main__":
    main()
