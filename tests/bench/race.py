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

RATE, WARMUP = 6e-4, 0.04  # the recipe, with cross-entropy, decay weights and a clip at 1


def train(*words):
    command = [Path(sys.executable).with_name("dflash-train"), *map(str, words)]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def specforge(options, out):
    store = open_store(options.work / "corpus")
    settings = resolve(TrainSettings(store=store.path, out=out, train_vocab=0), store)
    config = drafter_config(settings, store.manifest.target)
    torch.manual_seed(0)
    peer, load = peers.SpecForge(store, settings, config, pick_device("cpu")), Batches(store, settings)
    optimizer, began = torch.optim.AdamW(peer.parameters, weight_decay=0, fused=True), time.process_time()
    for step in count(1):
        done = (time.process_time() - began) / (60 * options.minutes)  # the schedule follows the clock
        if done >= 1:
            break
        cosine = (1 + math.cos(math.pi * (done - WARMUP) / (1 - WARMUP))) / 2
        optimizer.param_groups[0]["lr"] = RATE * (max(done / WARMUP, 0.1) if done < WARMUP else cosine)
        (row,) = load(step)
        peer.model.num_anchors = settings.max_anchors // len(row.documents)
        peers.optimise(peer.parameters, optimizer, peer.model(*peer.inputs(row.documents))[0])
    out.mkdir(parents=True)
    (out / CONFIG_FILE).write_text(json.dumps(to_published(config, store.manifest.target)))
    write_tensors(out / MODEL, peer.drafter.state_dict())
    return {"train_steps": step - 1, "minutes": (time.process_time() - began) / 60}


def ours(options, out):
    """The whole command, with its start and its validation."""
    train("run", "--store", options.work / "corpus", "--out", out, "--steps", options.steps)
    return {"train_steps": options.steps, "minutes": sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) / 60}


def main():
    runners = {"ours": ours, "specforge": specforge}  # in this order, for the count of children's time
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runners", nargs="*", default=list(runners), metavar="RUNNER")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--minutes", type=float, default=30, help="SpecForge's time")
    parser.add_argument("--steps", type=int, default=200, help="ours; choose what fits a third of that time")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    for name in filter(options.runners.__contains__, runners):
        out = options.work / f"race-{name}"
        if out.exists():
            parser.error(f"{out} exists; remove it")
        result = runners[name](options, out)
        judged = json.loads(train("eval", out, "--store", options.work / "test", "--precision", "bfloat16", "--json"))
        print(json.dumps({name: result | judged}), flush=True)


if __name__ == "__main__":
    main()
