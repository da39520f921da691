"""Trains from a stand-in Hub on loopback, counts the requests of each step, and compares the weights with local ones.

It also calculates how many resolver requests the 27B recipe would make.

python tests/bench/hub_reads.py FOLDER
"""

import argparse
import logging
import random
import sys
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))
from dflash_shared.store import part
from dflash_train.data.selection import Selection
from support.helpers import SMALL_DRAFTER, extract, make_target, snapshot, train, write_rows
from support.hub import StoreHub, files_in


def measure(folder):
    rng = random.Random(0)
    lengths = [rng.randrange(256, 500) for _ in range(400)]
    rows = [{"input_ids": rng.choices(range(4, 260), k=n), "loss_mask": [0] * 99 + [1] * (n - 99)} for n in lengths]
    target = make_target(folder / "target", hidden_size=256)
    data = write_rows(folder / "data.jsonl", rows)
    extract("run", model=target, data=data, store=folder / "store", layers="0,1,2,3,4", shard_tokens=8192)
    files = files_in(folder / "store")
    size = sum(map(len, files.values()))
    print(f"the store has {len(files)} files and {size / 1e6:.1f} MB")

    flags = SMALL_DRAFTER | {"token_budget": 2048, "rows_per_step": 1, "epochs": 2}
    train("run", store=folder / "store", out=folder / "local", **flags)
    counts = []  # the totals before each step's read
    read_many = Selection.read_many
    hub = StoreHub("us/states", {"main": files})
    hub.limit = 100

    def counted(*arguments):
        counts.append(hub.requests + Counter(bytes=hub.bytes_sent))
        return read_many(*arguments)

    logging.getLogger("huggingface_hub.utils._http").disabled = True
    with hub.running(folder / "home"), mock.patch.object(Selection, "read_many", counted):
        train("run", store="hf://datasets/us/states", out=folder / "remote", **flags)
    counts = [Counter(), *counts, hub.requests + Counter(bytes=hub.bytes_sent)]
    steps = len(counts) - 3  # the estimate reads one sequence first
    half = 2 + steps // 2
    spans = {"opening": (0, 2), "steps 1-10": (2, 12), "rest of epoch 1": (12, half), "epoch 2": (half + 1, steps + 1)}
    for name, (first, end) in (spans | {"in all": (0, steps + 2)}).items():
        used = counts[end] - counts[first]
        each = 1 if name in ("opening", "in all") else end - first
        requests = ", ".join(f"{used[kind] / each:.1f} {kind}" for kind in ("api", "resolver", "cdn", "429"))
        print(f"{name}{f', each of {each}' * (each > 1)}: {requests}; {used['bytes'] / size:.1%} of the store")
    assert snapshot(folder / "remote/checkpoints") == snapshot(folder / "local/checkpoints")
    print("the checkpoints are bit-identical")


def calculate(shards=7700, documents=1.1e6, steps=30_500, step_seconds=9.3 * 3600 / (6 * 30_500)):
    """Each rank keeps some files' addresses, and forgets them all when it has too many."""
    for name, files in (("int4", 9), ("--bits", 5)):  # the states, the tokens, the mask and the teacher's two
        kept = part._MAX_OPEN_URLS / files
        reads_to_fill = -shards * np.log(1 - kept / shards)
        requests = documents / steps * files * kept / reads_to_fill
        print(
            f"27B, {name}: {requests:.0f} resolver requests a step, {requests * 300 / step_seconds:,.0f} in 5 minutes"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    calculate()
    measure(parser.parse_args().folder)
