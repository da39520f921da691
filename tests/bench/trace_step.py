"""A training step of the 27B recipe on H100s, calculated from a trace at full size. docs/results.md reports it.

    python tests/bench/trace_step.py [--gpus 8] [--set drafter=dspark] ...

The trainer's own code runs on fake tensors, once for each rank, and `roofline` prices its kernels. It needs the CUDA
build of torch, but no GPU.

A kernel costs the longer of its arithmetic and its memory traffic at 2.8 TB/s. Matmuls run at 700 TFLOP/s, or 1,300 in
FP8. FlexAttention is priced by its tiles at 350, because its backward kernel spills registers. Collectives move 350
GB/s, and FSDP's overlap with compute. Kernel launches are free, and the host is assumed to keep up.
"""

import argparse
import json
import sys
import tempfile
import warnings
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.distributed import device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

sys.path.insert(0, str(Path(__file__).parent.parent))

from bench import roofline
from bench.synthetic import recipe_store
from dflash_shared.target_head import GPU_CHUNK_LOGITS, Embedding, LMHead
from dflash_train.data.batches import Batches
from dflash_train.drafter import attention
from dflash_train.readable import readable_estimate
from dflash_train.run.resolve import drafter_config, resolve
from dflash_train.runtime.ranks import Ranks
from dflash_train.settings import TrainSettings
from dflash_train.training import parallel, step
from dflash_train.training.estimate import estimate

WIDTH = 5120
VOCAB = 248320
TILE = 128  # of FlexAttention
RECIPE = {"intermediate_size": 17408, "sliding_layers": 4, "steps": 100, "compile": True, "precision": "bfloat16"}
RECIPE |= {"local_start": False}  # which needs values, and costs a step nothing
STEP = 50  # one with noise
PARTS = {  # the innermost of these files on the stack says what a kernel is for
    "states": "decode and noise",
    "losses": "loss",
    "dspark": "loss",
    "dflash2": "loss",
    "lilicorr": "loss",
    "attention": "attention",
    "muon": "Muon",
    "optimizers": "norm, rescale, AdamW",
    "clip_grad": "norm, rescale, AdamW",
    "_fsdp_collectives": "copies for collectives",
}
# FlexAttention is given half the rate of a matmul: it masks its scores, and its backward kernel spills registers.
FLEX_RATE = roofline.BFLOAT16_RATE / 2
FLEX_PASSES = {"flex": 1, "flex backward": 3.5}  # the latter computes the scores twice more: seven matmuls against two


def flops_in_tiles(blocks, config):
    """Of a layer's attention, on average. A tile of 128 queries computes every tile of keys that one of them sees."""
    tiles = 0
    for pattern in config.attention_patterns:
        first = blocks.first_context(pattern.window).flatten().split(TILE)
        stop = blocks.anchors.repeat_interleave(blocks.size).split(TILE)
        for own_first, own_stop in zip(first, stop, strict=True):
            tiles += 1 + (int(own_stop.max()) - 1) // TILE + 1 - int(own_first.min()) // TILE
    return 4 * tiles * TILE**2 * config.num_heads * config.head_dim / len(config.attention_patterns)


@dataclass(frozen=True)
class Transfer:
    """A collective."""

    bytes: float  # over one GPU's link
    waits: str  # for its result: "now", "later" (at the next that blocks), or "ahead" (now, but it began early)


@contextmanager
def recorded_collectives(events, gpus):
    share = (gpus - 1) / gpus

    def stand_in(link_bytes, waits):
        return lambda *args, **kwargs: events.append(Transfer(link_bytes(*args, **kwargs), waits))

    def whole(*args, **kwargs):
        return max(map(roofline.size, (*args, *kwargs.values())))

    def shared_out(*args, **kwargs):
        return share * whole(*args, **kwargs)

    stand_ins = {
        "all_reduce": stand_in(lambda *args, **kwargs: 2 * shared_out(*args, **kwargs), "now"),
        "broadcast": stand_in(whole, "now"),
        "all_to_all_single": stand_in(shared_out, "now"),
        # FSDP gathers ahead and reduces behind, on streams of their own.
        **dict.fromkeys(("all_gather_single", "all_gather_into_tensor"), stand_in(shared_out, "ahead")),
        **dict.fromkeys(("reduce_scatter_single", "reduce_scatter_tensor"), stand_in(shared_out, "later")),
    }
    with mock.patch.multiple(dist, create=True, **stand_ins):
        yield


@contextmanager
def gpu_path(fake_mode, store):
    """What the trainer would choose on a GPU, and the values that it reads back from one."""
    mesh = device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))  # it needs real tensors

    flex_kernel = attention._flex_kernel.__wrapped__(compiled=True)

    def embedding_and_lm_head(device, dtype):
        return Embedding(torch.empty(VOCAB, WIDTH, dtype=dtype)), LMHead(torch.empty(VOCAB, WIDTH, dtype=dtype))

    with ExitStack() as stack:
        for owner, name, stand_in in (
            (device_mesh, "init_device_mesh", lambda *_: mesh),
            (store, "embedding_and_lm_head", embedding_and_lm_head),
            (store, "mean_and_std", lambda layers: (torch.empty(len(layers), WIDTH),) * 2),
            (LMHead, "chunk_tokens", property(lambda head: GPU_CHUNK_LOGITS // len(head.weight))),
            (step, "uses_flex_attention", lambda *_: True),
            (attention, "_flex_kernel", lambda compiled: flex_kernel),
            (step, "convert_to_float8", lambda drafter, emulate: parallel.convert_to_float8(drafter, emulate=False)),
            (FakeTensor, "item", lambda tensor: 1.0),
            (FakeTensor, "__float__", lambda tensor: 1.0),
            (FakeTensor, "__int__", lambda tensor: 1),
            (FakeTensor, "tolist", lambda tensor: [1.0] * len(tensor)),
            (torch.nn.Module, "to_empty", to_fake),
            (torch.nn.Module, "to", lambda module, device: module),
        ):
            stack.enter_context(mock.patch.object(owner, name, stand_in))
        stack.enter_context(fake_mode)
        yield


def to_fake(model, device):
    weights = {name: torch.empty(each.shape) for name, each in model.state_dict().items()}
    model.load_state_dict(weights, assign=True)
    return model


def traced_rank(store, settings, rows, rank, gpus, fake_mode, events, record):
    """Its kernels, each with the part of the step that it is for, and its transfers, in order."""
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=gpus)
    with gpu_path(fake_mode, store), recorded_collectives(events, gpus):
        trainer = step.Trainer(store, settings, torch.device("cpu"), Ranks(rank, gpus))
        for _ in range(2):  # the first compiles, and makes the optimiser's state
            events.clear()
            with roofline.Meter(record):
                trainer.step(STEP, rows)
    dist.destroy_process_group()
    return list(events)


def record_kernel(events, attention_flops, kernel):
    part = next((PARTS[name] for name in roofline.calling_files() if name in PARTS), "drafter")
    if kernel.name in FLEX_PASSES:
        part = "attention"
        kernel = replace(kernel, flops=FLEX_PASSES[kernel.name] * attention_flops, rate=FLEX_RATE)
    events.append((part, kernel))


@contextmanager
def recipe(changes, bits=None):
    """Yield the recipe's store and settings."""
    with tempfile.TemporaryDirectory() as folder:
        store = recipe_store(Path(folder), final_hidden=changes.get("teacher") == "exact", bits=bits)
        yield store, resolve(TrainSettings(store=folder, out="unused", **RECIPE | changes), store)


def trace(changes, gpus, ranks=None, bits=None, compiling=roofline.compiling_to_kernels):
    """Return the events of each rank's step."""
    warnings.simplefilter("ignore")
    with recipe(changes, bits) as (store, settings):
        config = drafter_config(settings, store.manifest.target)
        rows = Batches(store, settings, Ranks(0, gpus))(STEP)
        rows[0].documents[0].codec.prepare(torch.device("cpu"))
        fake_mode = FakeTensorMode(allow_non_fake_inputs=True)
        fake_rows = [row.mapped(fake_mode.from_tensor) for row in rows]
        events = []
        record = partial(record_kernel, events, flops_in_tiles(rows[0].blocks, config))
        with compiling(record, fake_mode):
            traced = partial(traced_rank, store, settings, fake_rows, gpus=gpus, fake_mode=fake_mode, record=record)
            return [traced(rank=rank, events=events) for rank in ranks or range(gpus)]


def timeline(ranks, link_rate):
    """Seconds until the last rank ends. A transfer begins when the link is free and every rank has reached it."""
    clocks = [0.0] * len(ranks)
    link_free = 0.0
    remaining = [iter(events) for events in ranks]
    while True:
        transfers = []
        for rank, events in enumerate(remaining):
            for event in events:
                if isinstance(event, Transfer):
                    transfers.append(event)
                    break
                clocks[rank] += event[1].seconds
        if not transfers:
            return max(*clocks, link_free)
        waits = transfers[0].waits
        begins = link_free if waits == "ahead" else max(link_free, *clocks)
        link_free = begins + max(each.bytes for each in transfers) / link_rate
        if waits != "later":
            clocks = [max(clock, link_free) for clock in clocks]


def report(ranks, link_rate):
    def busy(events):
        return sum(event[1].seconds for event in events if not isinstance(event, Transfer))

    busiest, seconds = max(ranks, key=busy), timeline(ranks, link_rate)
    by_part = Counter()
    for part, kernel in (event for event in busiest if not isinstance(event, Transfer)):
        by_part[f"{part}: {'matmuls' if kernel.flops else 'other'}"] += kernel.seconds
    by_part["waiting for the link or a peer"] = seconds - busy(busiest)
    return {
        "step_ms": round(1e3 * seconds, 1),
        "link_gb": round(sum(event.bytes for event in busiest if isinstance(event, Transfer)) / 1e9, 2),
        "busiest_rank_ms": {name: round(1e3 * each, 1) for name, each in sorted(by_part.items())},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gpus", type=int, default=8)
    parser.add_argument("--link", type=float, default=350, help="GB/s into and out of each GPU; NVLink's by default")
    parser.add_argument("--set", action="append", default=[], metavar="SETTING=VALUE", help="in place of the recipe's")
    parser.add_argument("--kernels", type=int, default=0, help="also list this many of the dearest kinds of kernel")
    parser.add_argument("--account", action="store_true", help="print what `run --dry-run` would, and no times")
    options = parser.parse_args()
    changes = dict(each.split("=") for each in options.set)
    if options.account:
        with recipe(changes) as (store, settings):
            return print(readable_estimate(estimate(store, settings, torch.device("cuda"), options.gpus)))
    ranks = trace(changes, options.gpus)
    print(json.dumps(report(ranks, 1e9 * options.link), indent=1))
    kinds = Counter()
    for part, kernel in (event for event in ranks[0] if not isinstance(event, Transfer)):
        kinds[part, kernel.name, round(kernel.bytes / 1e6)] += kernel.seconds
    for (part, name, megabytes), seconds in kinds.most_common(options.kernels):
        print(f"{1e3 * seconds:6.2f} ms  {part}: {name} of {megabytes} MB")


if __name__ == "__main__":
    main()
