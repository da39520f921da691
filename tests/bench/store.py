"""The store's benchmarks.

    python tests/bench/store.py --work FOLDER [--small-disk FOLDER] STAGE ...

reads       shuffled documents at hidden size 5,120, against zarr-python
scale       peak memory as the data grows, and planning and opening 1.1M documents
crashes     20 kills, and a full disk if --small-disk names a file system that may be filled
"""

import argparse
import json
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import tensorstore
import zarr

sys.path.insert(0, str(Path(__file__).parent.parent))

from synthetic import synthetic_store

from dflash_shared import open_store
from support.helpers import arguments, extract, make_target, snapshot


def reads(options, scratch):
    shape = {"width": 5120, "layers": 5, "shards": 3, "documents_per_shard": 36, "length": 1800}
    documents = shape["shards"] * shape["documents_per_shard"]
    path = synthetic_store(scratch / "s", codec="int4", linked=False, **shape)
    store = open_store(path)
    order = random.Random(0).sample(range(documents), documents)
    root = zarr.open(path, mode="r")
    names = ["tokens", "loss_mask", *(f"hidden/{layer}" for layer in store.layers)]
    arrays = [root[f"train/{name}"] for name in names]

    def read_ours(layers=store.layers):
        for index in order:
            store.read("train", index, layers)

    def read_with_zarr():
        for start in store.index("train")["start"][order].tolist():
            for array in arrays:
                array[start : start + shape["length"]]

    def bytes_fetched(layers):
        before = tensorstore_bytes_read()
        read_ours(layers)
        return tensorstore_bytes_read() - before

    share = bytes_fetched([1, 3]) / bytes_fetched(store.layers)
    gigabytes = documents * shape["length"] * extract.json("info", path)["state_bytes_per_token"] / 1e9
    rates = [[gigabytes / seconds(read_ours), gigabytes / seconds(read_with_zarr)] for _ in range(3)]
    return {"gb_per_second_ours_and_zarr": rates, "bytes_of_two_layers_over_five": share}


def tensorstore_bytes_read():
    (metric,) = tensorstore.experimental_collect_matching_metrics("/tensorstore/kvstore/file/bytes_read")
    return metric["values"][0]["value"]


def scale(options, scratch):
    target = make_target(scratch / "model", hidden_size=128)
    small_run = {"block_size": 4, "num_draft_layers": 1, "max_anchors": 16, "epochs": 1, "eval_every": 0}
    result = {}
    for count in (500, 5000):
        data = random_rows(scratch / "d.jsonl", count, length=200)
        store = scratch / f"s{count}"
        result[f"peak_mb_for_{count}"] = {
            "extract": peak_mb("dflash-extract", model=target, data=data, store=store, shard_tokens=16384),
            "train": peak_mb("dflash-train", store=store, out=scratch / f"r{count}", **small_run),
            "store_mb": extract.json("info", store)["bytes"] / 1e6,
        }

    many = 1_100_000
    data = random_rows(scratch / "d.jsonl", many, length=8)
    planning = peak_mb("dflash-extract", model=target, data=data, store=scratch / "none", dry_run=True)
    shape = {"width": 8, "layers": 1, "shards": 30_000, "documents_per_shard": 37, "length": 8}
    path = synthetic_store(scratch / "many", codec="int4", **shape)
    opening = seconds(lambda: open_store(path).read("train", many, [0]))
    return result | {"planning_peak_mb": planning, "open_and_read_one_seconds": opening}


class Extraction:
    """One small extraction, which runs in a child process as often as it is asked to."""

    def __init__(self, scratch):
        data = random_rows(scratch / "d.jsonl", 200, length=100)
        self.flags = {"model": make_target(scratch / "model"), "data": data, "shard_tokens": 1000, "codec": "int4"}
        # The fork server imports these once, so that a random kill seldom falls among the imports.
        self.context = multiprocessing.get_context("forkserver")
        self.context.set_forkserver_preload(
            ["__main__", "dflash_extract.commands.extract", "transformers.models.llama.modeling_llama"]
        )

    def start(self, store):
        process = self.context.Process(target=extract_once, args=(self.flags | {"store": store},))
        process.start()
        return process

    def run(self, store, kill_after=None):
        """Return the exit status. The process is killed if it still runs after `kill_after` seconds."""
        process = self.start(store)
        process.join(kill_after)
        process.kill()
        process.join()
        return process.exitcode


def extract_once(flags):
    from dflash_extract.cli import app

    app(arguments("run", **flags))


def crashes(options, scratch):
    extraction = Extraction(scratch)
    assert extraction.run(scratch / "clean") == 0
    clean = snapshot(scratch / "clean")
    unbroken_seconds = seconds(lambda: extraction.run(scratch / "timed"))

    generator = random.Random(0)
    records_at_kills = []
    same_as_clean = []
    while len(records_at_kills) < 20:
        store = scratch / f"s{len(same_as_clean)}"
        while True:
            status = extraction.run(store, kill_after=generator.uniform(0, 0.6 * unbroken_seconds))
            if status == 0:
                break
            assert status == -signal.SIGKILL
            records_at_kills.append(len(list(store.glob("commits/*.json"))))
        same_as_clean.append(snapshot(store) == clean)

    result = {"records_at_each_kill": records_at_kills, "same_as_clean": same_as_clean}
    if options.small_disk:
        with tempfile.TemporaryDirectory(dir=options.small_disk) as folder:
            result["full_disk"] = full_disk(extraction, Path(folder), clean)
    return result


def full_disk(extraction, folder, clean):
    """Fill the disk in the middle of an extraction, then free it and resume."""
    store = folder / "s"
    ballast = folder / "ballast"
    process = extraction.start(store)
    while process.is_alive() and not (store / "commits/train-000003.json").exists():
        time.sleep(0.01)
    with suppress(OSError), ballast.open("wb", buffering=0) as file:
        while True:
            file.write(bytes(1 << 16))
    process.join()
    ballast.unlink()
    resumed = extraction.run(store) == 0
    return {"failed": process.exitcode != 0, "resumed": resumed, "same_as_clean": snapshot(store) == clean}


def random_rows(file, count, length):
    generator = random.Random(0)
    with file.open("w") as lines:
        for _ in range(count):
            tokens = [generator.randrange(4, 260) for _ in range(length)]
            print(json.dumps({"input_ids": tokens, "loss_mask": [1] * length}), file=lines)
    return file


def seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def peak_mb(program, **flags):
    """Run the program's `run` command, and return the most memory that it held."""
    process = subprocess.Popen(arguments(Path(sys.executable).with_name(program), "run", **flags), stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return usage.ru_maxrss / 1024


def main():
    stages = {stage.__name__: stage for stage in (reads, scale, crashes)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stages", nargs="+", choices=stages, metavar="STAGE")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--small-disk", type=Path)
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    for name in options.stages:
        with tempfile.TemporaryDirectory(dir=options.work) as scratch:
            print(json.dumps({name: stages[name](options, Path(scratch))}), flush=True)


if __name__ == "__main__":
    main()
