"""Learning per minute: our defaults against SpecForge's model and recipe. docs/results.md reports it.

    python tests/bench/race.py --work FOLDER [specforge] [ours]

FOLDER is what data.py filled. Minutes are those of one core, as CPU time, so that other work
on the machine does not count. SpecForge's drafter has the shape that our defaults give.
"""

import argparse
import json
import math
import os
import resource
import subprocess
import sys
import time
from itertools import count
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parent.parent))

import peers

from dflash_shared import open_store
from dflash_shared.devices import pick_device
from dflash_shared.drafter_files import CONFIG_FILE
from dflash_train.data.batches import Batches
from dflash_train.formats.checkpoints import MODEL, write_tensors
from dflash_train.formats.published import to_published
from dflash_train.settings import TrainSettings
from dflash_train.training.resolve import drafter_config, resolve

# SpecForge's recipe also has cross-entropy, decay weights and a clip at 1, which peers.py sets.
PEAK_RATE = 6e-4
WARMUP_SHARE = 0.04


def dflash_train(*words):
    """Run the command in a process of its own, and return its standard output."""
    command = [Path(sys.executable).with_name("dflash-train"), *map(str, words)]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def specforge_rate(share_done):
    """Return the learning rate: a linear warm-up, and then a cosine."""
    if share_done < WARMUP_SHARE:
        return PEAK_RATE * max(share_done / WARMUP_SHARE, 0.1)
    cosine = math.cos(math.pi * (share_done - WARMUP_SHARE) / (1 - WARMUP_SHARE))
    return PEAK_RATE * (1 + cosine) / 2


def train_specforge(options, out):
    """Train SpecForge's model on our batches until its time is up, and save it in the published layout."""
    store = open_store(options.work / "corpus")
    settings = resolve(TrainSettings(store=store.path, out=out, train_vocab=0), store)
    config = drafter_config(settings, store.manifest.target)
    torch.manual_seed(0)
    peer = peers.SpecForge(store, settings, config, pick_device("cpu"))
    rows_of_step = Batches(store, settings)
    optimizer = torch.optim.AdamW(peer.parameters, weight_decay=0, fused=True)

    began = time.process_time()
    for step in count(1):
        # The schedule follows the clock, since the number of steps is not known beforehand.
        share_done = (time.process_time() - began) / (60 * options.minutes)
        if share_done >= 1:
            break
        optimizer.param_groups[0]["lr"] = specforge_rate(share_done)
        (row,) = rows_of_step(step)
        peer.model.num_anchors = settings.max_anchors // len(row.documents)
        loss = peer.model(*peer.inputs(row.documents))[0]
        peers.optimise(peer.parameters, optimizer, loss)

    out.mkdir(parents=True)
    (out / CONFIG_FILE).write_text(json.dumps(to_published(config, store.manifest.target)))
    write_tensors(out / MODEL, peer.drafter.state_dict())
    return {"train_steps": step - 1, "minutes": (time.process_time() - began) / 60}


def train_ours(options, out):
    """Train with our defaults, from random weights. The time is the whole command's, start and validation included."""
    dflash_train("run", "--store", options.work / "corpus", "--out", out, "--steps", options.steps, "--no-local-start")
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return {"train_steps": options.steps, "minutes": (usage.ru_utime + usage.ru_stime) / 60}


def main():
    # Ours goes first: its time is that of all child processes so far.
    runners = {"ours": train_ours, "specforge": train_specforge}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runners", nargs="*", default=list(runners), metavar="RUNNER")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--minutes", type=float, default=30, help="SpecForge's time")
    parser.add_argument("--steps", type=int, default=200, help="ours; choose what fits a third of that time")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    for name, runner in runners.items():
        if name not in options.runners:
            continue
        out = options.work / f"race-{name}"
        if out.exists():
            parser.error(f"{out} exists; remove it")
        result = runner(options, out)
        scores = dflash_train("eval", out, "--store", options.work / "test", "--precision", "bfloat16", "--json")
        print(json.dumps({name: result | json.loads(scores)}), flush=True)


if __name__ == "__main__":
    main()
