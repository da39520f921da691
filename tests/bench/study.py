"""Make the table of training settings in docs/results.md: the test bed, the runs, and the cost of each one's step.

    python tests/bench/study.py --work FOLDER [--gsm8k HUB_ID_OR_FILE] [--table-only]

The same command again skips work that is done.

It trains docs/studies/recipe.toml in float32, which takes about six hours of one core. The baseline's learning rate is
the best of docs/studies/rates.toml. Intervals cover seeds and documents, and differences are paired. Seconds are CPU
time: the median of 20 steps that the variants take in turn. The estimated speed-up is calculated, by assuming that
drafting and verifying each take as long as reading their weights.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import torch

from bench.data import GSM8K
from dflash_shared import DFlashError, open_store
from dflash_train.data.batches import Batches
from dflash_train.run.resolve import resolve
from dflash_train.sweep.plan import read_sweep
from dflash_train.training.step import Trainer
from support.helpers import ROOT, train
from support.processes import BIN

SWEEP = ROOT / "docs/studies/recipe.toml"
OUT = "study"
TIMED_STEPS = 20
TARGET_WEIGHTS = 134_515_008  # SmolLM2-135M's
COLUMNS = (
    "Seeds",
    "Acceptance length",
    "Against the baseline",
    "Maths",
    "Code",
    "Seconds a step",
    "Estimated speed-up",
)


def make_runs(gsm8k):
    subprocess.run([sys.executable, ROOT / "tests/bench/bed.py", "--work", ".", "--gsm8k", gsm8k], check=True)
    subprocess.run([BIN / "dflash-train", "sweep", SWEEP, "--out", OUT], check=True)


def seconds_a_step(trainers, store):
    """The variants take a step each in turn, so that a busy moment slows them alike. Reading counts too."""
    batches = {name: Batches(store, trainer.settings) for name, trainer in trainers.items()}
    seconds = {name: [] for name in trainers}
    for step in range(1, TIMED_STEPS + 1):
        for name, trainer in trainers.items():
            start = time.process_time()
            trainer.step(step, batches[name](step))
            seconds[name].append(time.process_time() - start)
    return {name: statistics.median(own) for name, own in seconds.items()}


def draft_cost(drafter):
    """A draft's time in plain decoding steps, if each takes as long as reading its weights, as on a GPU."""
    config = drafter.config
    layers = sum(weight.numel() for name, weight in drafter.named_parameters() if name.startswith(("fc", "layers")))
    head = config.vocab_size * config.width
    markov_head = config.vocab_size * config.rank * config.drafted  # DSpark reads it again for each token
    return (layers + head + markov_head) / TARGET_WEIGHTS


def with_margin(row, key, sign=""):
    if row[key] is None:
        return ""
    return f"{row[key]:{sign}.3f} ± {row[key + '_high'] - row[key]:.3f}"


def print_table():
    store = open_store("train")
    trainers = {}
    for variant in read_sweep(str(SWEEP)).variants:
        trainers[variant.name] = Trainer(store, resolve(variant.settings, store), torch.device("cpu"))
    seconds = seconds_a_step(trainers, store)
    lengths = [row for row in train.json("report", OUT)["rows"] if row["measure"] == "acceptance length"]

    print("| | " + " | ".join(COLUMNS) + " |")
    print("|---" * (1 + len(COLUMNS)) + "|")
    for name, trainer in trainers.items():
        by_source = {row["source_name"]: row for row in lengths if row["variant"] == name}
        both = by_source[None]
        if not both["seeds"]:
            sys.exit(f"error: {name} has no finished run; leave out --table-only")
        cells = [
            name,
            str(both["seeds"]),
            with_margin(both, "value"),
            with_margin(both, "difference", "+"),
            f"{by_source['maths']['value']:.3f}",
            f"{by_source['code']['value']:.3f}",
            f"{seconds[name]:.3f}",
            f"{both['value'] / (1 + draft_cost(trainer.drafter)):.2f}",
        ]
        print("| " + " | ".join(cells) + " |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--gsm8k", default=GSM8K, help=f"a Hub id, or a file of its training split (default: {GSM8K})")
    parser.add_argument("--table-only", action="store_true", help="train nothing, and use the runs that are finished")
    options = parser.parse_args()
    gsm8k = os.path.abspath(options.gsm8k) if os.path.exists(options.gsm8k) else options.gsm8k

    options.work.mkdir(parents=True, exist_ok=True)
    os.chdir(options.work)  # the sweep's stores are named from here
    if not options.table_only:
        make_runs(gsm8k)
    torch.set_num_threads(1)
    try:
        print_table()
    except DFlashError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
