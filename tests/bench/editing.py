"""What it takes to edit and publish a store. docs/results.md reports it.

    python tests/bench/editing.py --work FOLDER STAGE ...

removal     remove 1% of a store, by source and by data: the bytes written, the time, and a search of all files
kills       20 removals that get SIGKILL, each at a random moment between its first write and its end
scale       each command's time and peak memory, on two stores that are ten times apart
files       the files of the recipe's job, calculated by placing 1.1M documents in shards as extraction does

The stores are of a random target with hidden size 256. They have 100 sources, whose documents are mixed in the data
and begin with one system prompt. Each command is a new process with one thread, so its figures include the imports.
"""

import argparse
import json
import os
import random
import re
import shutil
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parent.parent))

from dflash_extract.settings import DEFAULT_SHARD_TOKENS
from dflash_extract.write import placement
from dflash_shared import open_store
from dflash_shared.store import codecs, layout, lookup
from support.edits import found_in_files, read_back
from support.helpers import arguments, extract, make_target, read_lines, snapshot, write_rows
from support.processes import BIN

SMALL, LARGE = 1000, 10_000  # documents
SOURCES = 100


def made(work, documents, name="store"):
    """Return a store and its data, and make them if need be."""
    store, data = work / f"{name}-{documents}", work / f"{name}-{documents}.jsonl"
    if not (store / "commits/complete.json").exists():
        rng = random.Random(store.name)
        rows = []
        for number in range(documents):
            tokens = [*range(4, 44), *rng.choices(range(4, 260), k=rng.randint(100, 400))]
            mask = [0] * 80 + [1] * (len(tokens) - 80)
            rows.append({"input_ids": tokens, "loss_mask": mask, "customer": f"customer-{number % SOURCES:02}"})
        target = make_target(work / "target", hidden_size=256)
        extract("run", model=target, data=write_rows(data, rows), store=store, source_column="customer", top_k=8)
    return store, data


def linked_copy(store, work):
    """No file of a store is ever changed, so hard links are as good as a copy."""
    shutil.rmtree(work / "edited", ignore_errors=True)
    return shutil.copytree(store, work / "edited", copy_function=os.link, ignore=shutil.ignore_patterns(".lock"))


def start(*words, **flags):
    command = arguments(BIN / "dflash-extract", *words, **flags)
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    return subprocess.Popen(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, **quiet)


def measured(*words, **flags):
    """Return a command's seconds and its peak memory. The system's own figure for a child would include its parent."""
    began = time.monotonic()
    process = start(*words, **flags)
    peak = 0
    while process.poll() is None:
        peak = max([peak, *map(int, re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text()))])
        time.sleep(0.02)
    assert process.returncode == 0, words
    return f"{time.monotonic() - began:.1f} s, {peak * 1024 / 1e6:,.0f} MB"


def one_percent(data, work):
    """Return the flags that remove one source, and those that remove as many random records, each with its records."""
    rows = read_lines(data)
    drawn = random.Random(0).sample(rows, len(rows) // SOURCES)
    return [({"source": "customer-07"}, rows[7::SOURCES]), ({"data": write_rows(work / "drawn.jsonl", drawn)}, drawn)]


def removal(work):
    store, data = made(work, LARGE)
    old_files = {file.stat().st_ino for file in store.rglob("*")}
    size = extract.json("info", store)["bytes"]
    results = {"store": {"bytes": size, "shards": len(open_store(store).manifest.shards())}}
    for flags, rows in one_percent(data, work):
        edited = linked_copy(store, work)
        needles = [np.array(row["input_ids"][-12:], "<i4").tobytes() for row in rows]
        before = len(found_in_files(edited, needles))
        cost = measured("remove", edited, yes=True, **flags)
        new = [file.stat() for file in edited.rglob("*") if file.is_file()]
        written = sum(status.st_size for status in new if status.st_ino not in old_files)
        results[f"--{next(iter(flags))}"] = {
            "cost": cost,
            "written": f"{written / 1e6:,.1f} MB, {written / size:.1%}",
            "endings found before and after": [before, len(found_in_files(edited, needles)), f"of {len(needles)}"],
        }
    return results


def kills(work):
    store, _ = made(work, SMALL)
    words = ["remove", work / "edited", "--yes", *(f"--source=customer-{n:02}" for n in range(0, SOURCES, 9))]

    def started():
        first_new = linked_copy(store, work) / f"train/tokens/c/{open_store(store).manifest.splits['train'].shards}"
        process = start(*words)
        while not first_new.exists():
            assert process.poll() is None
            time.sleep(0.001)
        return process, time.monotonic()

    process, began = started()
    marker = work / "edited/commits/removal.json"
    for is_there in (False, True):
        while marker.exists() == is_there:
            time.sleep(0.001)
    seconds = time.monotonic() - began
    process.wait()
    expected, states = snapshot(work / "edited"), {"old": read_back(store), "new": read_back(work / "edited")}

    rng = random.Random(0)
    outcomes = Counter()
    while outcomes.total() < 20:
        process, _ = started()
        time.sleep(rng.uniform(0, seconds))
        process.kill()
        process.wait()
        found = read_back(work / "edited")
        state = next((name for name, documents in states.items() if documents == found), "neither")
        if state != "new" or marker.exists():  # or the kill came too late
            extract(*words)
            outcomes[f"read as {state}, then {'equal' if snapshot(work / 'edited') == expected else 'unequal'}"] += 1
    return outcomes


def scale(work):
    results = {}
    for documents in (SMALL, LARGE):
        store, data = made(work, documents)
        other, _ = made(work, SMALL, "other")
        facts = extract.json("info", store)
        costs = results[f"{facts['tokens']:,} tokens, {facts['bytes'] / 1e6:,.0f} MB"] = {}
        for flags, _ in one_percent(data, work):
            costs[f"remove --{next(iter(flags))}"] = measured("remove", linked_copy(store, work), yes=True, **flags)
        for flags in (
            {"source": "customer-07"},
            {"sample": documents // 10},
            {"add_store": other},
            {"anonymise": True},
        ):
            shutil.rmtree(work / "copy", ignore_errors=True)
            costs[f"convert --{next(iter(flags))}"] = measured("convert", store, work / "copy", **flags)
        costs["info --card"] = measured("info", work / "copy", card=True)
        for name, source in {"STORE": store, "FILE": data}.items():
            shutil.rmtree(work / "copy")
            flags = {"model": work / "target", "data": source, "store": work / "copy", "tokenise_workers": 1}
            costs[f"run --plan-only --data {name}"] = measured("run", plan_only=True, **flags)
    return results


def files(_work):
    lengths = np.random.default_rng(0).lognormal(7.2, 0.8, 1_300_000).clip(50, 16_384).astype(int)
    documents = np.zeros(np.searchsorted(lengths.cumsum(), 2e9), layout.DOCUMENT)
    documents["length"] = lengths[: len(documents)]
    splits = {"val": documents[:2000], "train": documents[2000:]}

    def manifest_for(codec, final_hidden, shard_rows):
        infos = {}
        for split, own in splits.items():
            most = shard_rows if split == "train" else max(DEFAULT_SHARD_TOKENS, shard_rows // 4)
            shards = placement.place(own, np.arange(len(own)), np.zeros(len(own), int), most, shard_rows)
            infos[split] = lookup.split_info(own, shards, codec if split == "train" else codecs.EXACT)
        target = layout.TargetInfo.model_construct(width=5120)
        shape = {"layers": list(range(5)), "top_k": 32, "final_hidden": final_hidden, "shard_rows": shard_rows}
        return layout.Manifest.model_construct(target=target, splits=infos, **shape)

    results = {}
    jobs = {"int4": ("int4/1", False), "int4 --final-hidden": ("int4/1", True), "--bits": (codecs.PRINCIPAL, False)}
    for name, job in jobs.items():
        tried = [manifest_for(*job, DEFAULT_SHARD_TOKENS)]
        while not placement.fits_the_hub(tried[-1:]):
            tried.append(manifest_for(*job, 2 * tried[-1].shard_rows))
        results[name] = {
            f"{each.shard_rows:,} tokens": f"{len(each.shards()):,} shards, {placement.shard_file_count(each):,} files"
            for each in (tried[0], tried[-1])
        }
    return results


STAGES = {stage.__name__: stage for stage in (removal, kills, scale, files)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stages", nargs="+", choices=STAGES, metavar="STAGE")
    parser.add_argument("--work", type=Path, required=True)
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    for stage in options.stages:
        print(json.dumps({stage: STAGES[stage](options.work.resolve())}, indent=1), flush=True)


if __name__ == "__main__":
    main()
