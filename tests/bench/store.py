"""The store's benchmarks. docs/results.md reports them.

    python tests/bench/store.py --work FOLDER [--small-disk FOLDER] STAGE ...

codecs      size and error of each codec; FOLDER/corpus is the store that data.py makes
reads       shuffled whole documents at width 5,120, beside zarr-python
scale       peak memory as the data grows, and planning and opening 1.1M documents
crashes     20 kills, and a full disk if --small-disk names a file system that may be filled
"""

import argparse
import json
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from itertools import islice
from pathlib import Path

import tensorstore
import torch
import zarr

sys.path.insert(0, str(Path(__file__).parent.parent))

from synthetic import synthetic_store

from dflash_shared import open_store
from support.helpers import arguments, extract, make_target, snapshot


def codecs(options, scratch):
    exact, result = open_store(options.work / "corpus"), {}
    values = len(exact.layers) * exact.manifest.target.width
    for codec in ("bf16", "int8", "int4", "int2", "joint"):
        copy = options.work / "codecs" / codec  # which the codec study trains from
        facts = extract.json("convert", exact.path, copy, codec=codec)
        size = facts["state_bytes_per_token"]
        optional = sum(each.stat().st_size for each in copy.glob("*/final_hidden/c/*/*")) / facts["tokens"]
        result[codec] = {"state_bytes": size, "bits": 8 * size / values}
        result[codec]["all_bytes_but_final_hidden"] = facts["bytes_per_token"] - optional
        if codec == "bf16":
            continue
        # First tokens apart: they are so large that they would decide a sum over all tokens.
        signal, error = torch.zeros(2, 2, len(exact.layers), dtype=torch.float64)
        for one, other in zip(exact.documents("train"), open_store(copy).documents("train"), strict=True):
            for total, squares in ((signal, one.hidden.square()), (error, (one.hidden - other.hidden).square())):
                total += torch.stack([squares[0].sum(1), squares[1:].sum((0, 2))])
        first, others = (10 * (signal / error).log10()).tolist()
        result[codec] |= {"db_first_tokens": first, "db_other_tokens": others}
    return result


def reads(options, scratch):
    shape = {"width": 5120, "layers": 5, "shards": 3, "documents_per_shard": 36, "length": 1800}
    path = synthetic_store(scratch / "s", codec="int4", linked=False, **shape)
    store, root = open_store(path), zarr.open(path, mode="r")
    order = random.Random(0).sample(range(108), 108)
    arrays = [root[f"train/{name}"] for name in ("tokens", "loss_mask", *(f"hidden/{n}" for n in store.layers))]

    def ours(layers=store.layers):
        for index in order:
            store.read("train", index, layers)

    def plain():
        for start in store.index("train")["start"][order].tolist():
            for array in arrays:
                array[start : start + 1800]

    def fetched(layers):
        def total():
            (metric,) = tensorstore.experimental_collect_matching_metrics("/tensorstore/kvstore/file/bytes_read")
            return metric["values"][0]["value"]

        before = total()
        ours(layers)
        return total() - before

    share, stored = fetched([1, 3]) / fetched(store.layers), extract.json("info", path)["state_bytes_per_token"]
    rates = [[108 * 1800 * stored / seconds(read) / 1e9 for read in (ours, plain)] for _ in range(3)]
    return {"gb_per_second_ours_and_zarr": rates, "bytes_of_two_layers_over_five": share}


def scale(options, scratch):
    target, result = make_target(scratch / "model", hidden_size=128), {}
    small = {"block_size": 4, "num_draft_layers": 1, "max_anchors": 16, "epochs": 1, "eval_every": 0}
    for count in (500, 5000):
        data, store = random_rows(scratch / "d.jsonl", count, 200), scratch / f"s{count}"
        result[f"peak_mb_for_{count}"] = {
            "extract": peak_mb("dflash-extract", model=target, data=data, store=store, shard_tokens=16384),
            "train": peak_mb("dflash-train", store=store, out=scratch / f"r{count}", **small),
            "store_mb": extract.json("info", store)["bytes"] / 1e6,
        }
    data = random_rows(scratch / "d.jsonl", 1_100_000, 8)
    planning = peak_mb("dflash-extract", model=target, data=data, store=scratch / "none", dry_run=True)
    shape = {"width": 8, "layers": 1, "shards": 30_000, "documents_per_shard": 37, "length": 8}
    path = synthetic_store(scratch / "many", codec="int4", **shape)
    opening = seconds(lambda: open_store(path).read("train", 1_100_000, [0]))
    return result | {"planning_peak_mb": planning, "open_and_read_one_seconds": opening}


def crashes(options, scratch):
    data, generator = random_rows(scratch / "d.jsonl", 200, 100), random.Random(0)
    flags = {"model": make_target(scratch / "model"), "data": data, "shard_tokens": 1000, "codec": "int4"}
    context = multiprocessing.get_context("forkserver")  # which spares each process the imports
    context.set_forkserver_preload(
        ["__main__", "dflash_extract.commands.extract", "transformers.models.llama.modeling_llama"]
    )

    def run(store, patience=None):
        process = context.Process(target=extract_once, args=(flags | {"store": store},))
        process.start()
        process.join(patience)
        process.kill()
        process.join()
        return process.exitcode

    assert run(scratch / "clean") == 0
    clean, whole = snapshot(scratch / "clean"), seconds(lambda: run(scratch / "timed"))
    kills, same = [], []
    while len(kills) < 20:
        store = scratch / f"s{len(same)}"
        while status := run(store, generator.uniform(0, 0.6 * whole)):
            assert status == -9
            kills.append(len(list(store.glob("commits/*.json"))))
        same.append(snapshot(store) == clean)
    result = {"records_at_each_kill": kills, "same_as_clean": same}
    if options.small_disk:
        with tempfile.TemporaryDirectory(dir=options.small_disk) as folder:
            store, ballast = Path(folder, "s"), Path(folder, "ballast")
            process = context.Process(target=extract_once, args=(flags | {"store": store},))
            process.start()
            while process.is_alive() and not (store / "commits/train-000003.json").exists():
                time.sleep(0.01)
            with suppress(OSError), ballast.open("wb", buffering=0) as file:
                while True:
                    file.write(bytes(1 << 16))
            process.join()
            ballast.unlink()
            result["full_disk"] = {"failed": process.exitcode != 0, "resumed": run(store) == 0}
            result["full_disk"]["same_as_clean"] = snapshot(store) == clean
    return result


def extract_once(flags):
    from dflash_extract.cli import app

    app(arguments("run", **flags))


def random_rows(file, count, length):
    generator = random.Random(0)
    tokens = iter(lambda: generator.randrange(4, 260), None)
    with file.open("w") as lines:
        for _ in range(count):
            print(json.dumps({"input_ids": list(islice(tokens, length)), "loss_mask": [1] * length}), file=lines)
    return file


def seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def peak_mb(program, **flags):
    process = subprocess.Popen(arguments(Path(sys.executable).with_name(program), "run", **flags), stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return usage.ru_maxrss / 1024


def main():
    stages = {stage.__name__: stage for stage in (codecs, reads, scale, crashes)}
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
