"""Checksums of all that the commands write, to show that a change of the code changed no result.

    python tests/bench/checksums.py --model MODEL --data FILE --more FILE --work FOLDER > after.txt
    PYTHONPATH=OLD/shared:OLD/extract:OLD/train python tests/bench/checksums.py ... > before.txt
    diff before.txt after.txt

It makes a store with each codec, then trains, evaluates and exports each kind of drafter with one seed.
It calls the two commands and nothing else of ours, so it runs on any release. A run records its store's path, so give
the same FOLDER both times, and delete it in between.
"""

import argparse
import hashlib
import json
import os
import sys
from pathlib import Path

import torch
from typer.testing import CliRunner

from dflash_extract.cli import app as extract_app
from dflash_train.cli import app as train_app

STORES = {codec: f"--codec {codec}" for codec in ("bf16", "int8", "int4", "int2")} | {"bits": "--bits 1.5"}
STORE = "--shard-tokens 4096 --val-fraction 0.2 --final-hidden --device cpu"
RUN = "--steps 6 --log-every 1 --eval-documents 2 --token-budget 1024 --max-anchors 32 --seed 1 --device cpu"
RUNS = {
    "dflash": "--store int4",
    "dspark": "--store int4 --drafter dspark",
    "dflash2": "--store int4 --drafter dflash2",
    "lilicorr": "--store int4 --drafter lilicorr",
    "control": "--store int8 --control --loss ce --weighting decay --optimizer adamw",
    "sliding": "--store bits --sliding-layers 1 --sliding-window 8 --loss tv --weighting tree --noise-scale relative",
    "exact": "--store bf16 --drafter dspark --teacher exact --ce-share 0.2 --noise-type uniform --rows-per-step 2",
    "sampled": "--store int2 --drafter dflash2 --train-vocab 200 --max-anchors 8",
    "mixed": "--store int4 --add-store other --checkpoint-every 2 --eval-every 3",
    "continued": "--store int4 --from-checkpoint dflash --steps 9",
    "warm": "--store int4 --drafter dspark --init dflash-export --precision bfloat16",
}
TIMINGS = ("second", "queue_depth", "mfu", "memory")  # parts of the names of metrics that vary between runs


def call(app, words):
    """Run a command in this process, and return its standard output."""
    result = CliRunner().invoke(app, words, catch_exceptions=False)
    if result.exit_code:
        sys.exit(f"{' '.join(words)}: {result.stderr}")
    return result.stdout


def without_timings(metrics):
    lines = [json.loads(line) for line in metrics.splitlines()]
    kept = [{key: line[key] for key in line if not any(part in key for part in TIMINGS)} for line in lines]
    return json.dumps(kept).encode()


def write_everything(model, data, more):
    run = ["run", "--model", model, *STORE.split()]
    for name, flags in STORES.items():
        call(extract_app, [*run, "--data", data, "--store", name, *flags.split()])
    call(extract_app, [*run, "--data", more, "--store", "other"])
    call(extract_app, [*run, "--data", data, "--store", "appended"])
    call(extract_app, [*run, "--data", more, "--store", "appended", "--append"])
    call(extract_app, ["convert", "bf16", "converted", "--codec", "int4"])
    for name, flags in RUNS.items():
        call(train_app, f"run --out {name} {RUN} {flags}".split())
        scores = call(train_app, f"eval {name} --store int4 --limit 2 --json".split())
        Path(f"{name}.json").write_text(scores)
        if name != "control":  # which cannot be served
            call(train_app, f"export {name} --out {name}-export".split())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True, help="a Hub id, or a folder by its absolute path")
    parser.add_argument("--data", required=True, type=Path, help="a few dozen conversations")
    parser.add_argument("--more", required=True, type=Path, help="others, to append and to mix in")
    parser.add_argument("--work", required=True, type=Path)
    options = parser.parse_args()
    data, more = options.data.resolve(), options.more.resolve()

    torch.set_num_threads(1)  # their number changes rounding
    options.work.mkdir(parents=True)
    os.chdir(options.work)
    write_everything(options.model, str(data), str(more))

    for file in sorted(each for each in Path().rglob("*") if each.is_file()):
        content = file.read_bytes()
        if file.name == "metrics.jsonl":
            content = without_timings(content)
        print(hashlib.sha256(content).hexdigest(), file)


if __name__ == "__main__":
    main()
