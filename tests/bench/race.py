"""How soon we reach each peer's acceptance length on the test bed. docs/results.md reports it.

    python tests/bench/race.py --work FOLDER [PEER ...]

FOLDER is what bed.py filled. All train the bed's drafter on the same rows, compiled and in bfloat16. Each peer's
recipe and learning rate are chosen on the store `tune`, and three seeds are judged on `test`. Seconds are the median
step's CPU time times the steps, so compiling does not count. Results are kept in FOLDER/race, and are not made twice.
"""

import argparse
import json
import statistics
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).parent.parent))

from bench import peers
from dflash_shared import open_store
from dflash_shared.devices import pick_device
from dflash_train.data.batches import Batches
from dflash_train.drafter.model import Drafter
from dflash_train.evaluation.replay import replay, replayable
from dflash_train.evaluation.scores import contributions, estimate
from dflash_train.run.resolve import drafter_config, resolve
from dflash_train.schedules import learning_rate
from dflash_train.settings import TrainSettings
from dflash_train.training.step import Trainer
from support.helpers import ROOT

CPU = torch.device("cpu")
SEEDS = (0, 1, 2)
PEER_STEPS = 300
# The defaults of a run that is short and sees its data once.
OUR_RECIPE = {"muon_momentum": 0.85, "noise_start": 0}
# All get the bed's schedule. A peer's recipe is chosen at the middle one of its learning rates.
RATES = {"specforge": (1e-3, 2e-3, 4e-3), "speculators": (3e-3, 6e-3, 12e-3)}
RECIPES = {
    "specforge": {"cross-entropy": partial(peers.SpecForge, recompute=False)},
    "speculators": {
        "D-PACE, 4,096 tokens": partial(peers.Speculators, draft_vocab=4096),
        "KL, 4,096 tokens": partial(peers.Speculators, draft_vocab=4096, loss="kl_div", dpace=False),
    },
}


def bed_settings(store, **changes):
    flags = {"store": store.path, "out": "unused", "precision": "bfloat16", "compile": True} | changes
    return resolve(TrainSettings.load(flags, str(ROOT / "docs/studies/bed.toml")), store)


def median_step_seconds(steps):
    """steps: yields one function for each step."""
    seconds = []
    for step in steps:
        began = time.process_time()
        step()
        seconds.append(time.process_time() - began)
    return statistics.median(seconds)


def train_ours(store, **changes):
    """Our time includes reading, decoding and noise."""
    settings = bed_settings(store, **OUR_RECIPE, **changes)
    trainer = Trainer(store, settings, CPU)
    rows = Batches(store, settings)
    steps = (lambda step=step: trainer.step(step, rows(step)) for step in range(1, settings.steps + 1))
    seconds = median_step_seconds(steps)
    return type(trainer.drafter).from_weights(trainer.drafter.config, trainer.weights()), None, seconds * settings.steps


def train_peer(kind, store, **changes):
    settings = bed_settings(store, teacher="exact", train_vocab=0, steps=PEER_STEPS, **changes)
    torch.manual_seed(settings.seed)
    peer = kind(store, settings, CPU, compiled=True)
    rows = Batches(store, settings)
    steps = (
        partial(peer.step, [peer.inputs(row) for row in rows(step)], learning_rate(step, settings))
        for step in range(1, settings.steps + 1)
    )
    seconds = median_step_seconds(steps)
    drafter = Drafter(drafter_config(settings, store.manifest.target))
    assert drafter.load_state_dict(peer.drafter.state_dict(), strict=False).missing_keys == ["input_scale"]
    return drafter, peer.vocabulary, seconds * settings.steps


def judged(drafter, vocabulary, store):
    """Replay every second document. With a reduced vocabulary no other token can be drafted, as in serving."""
    embedding, head = store.embedding_and_lm_head(CPU, torch.bfloat16)
    if vocabulary is not None:
        bias = torch.full((len(head.weight),), -1e4, dtype=torch.bfloat16).index_fill(0, vocabulary, 0)
        head = type(head)(head.weight, bias)
    scores = replay(drafter, store, replayable(store, "all")[::2], embedding, head)
    return {"tokens": [score.tokens for score in scores], "steps": [score.steps for score in scores]}


def result_of(work, name, train, **changes):
    file = work / "race" / f"{name} {json.dumps(changes, sort_keys=True)}.json"
    if not file.exists():
        torch._dynamo.reset()
        drafter, vocabulary, seconds = train(open_store(work / "train"), **changes)
        result = {each: judged(drafter, vocabulary, open_store(work / each)) for each in ("tune", "test")}
        file.parent.mkdir(exist_ok=True)
        file.write_text(json.dumps(result | {"seconds": seconds}))
    result = json.loads(file.read_text())
    result["tuned"] = sum(result["tune"]["tokens"]) / sum(result["tune"]["steps"])
    print(name, changes, f"{result['tuned']:.3f} on tune in {result['seconds']:.0f} s", file=sys.stderr, flush=True)
    return result


def by_seed_and_document(results):
    return contributions(*(np.array([result["test"][key] for result in results]) for key in ("tokens", "steps")))


def shown(values):
    found = estimate(values)
    return f"{found.value:.3f} ± {found.margin:.3f}"


def race(work, peer):
    def run(recipe, lr, seed=0):
        return result_of(work, f"{peer} {recipe}", partial(train_peer, RECIPES[peer][recipe]), lr=lr, seed=seed)

    rates = RATES[peer]
    recipe = max(RECIPES[peer], key=lambda recipe: run(recipe, rates[1])["tuned"])
    lr = max(rates, key=lambda lr: run(recipe, lr)["tuned"])
    theirs = [run(recipe, lr, seed) for seed in SEEDS]
    seconds = statistics.mean(result["seconds"] for result in theirs)
    line = {"peer": peer, "recipe": recipe, "lr": lr, "seconds": round(seconds)}
    print(json.dumps(line | {"acceptance_length": shown(by_seed_and_document(theirs))}, ensure_ascii=False), flush=True)

    our_step = result_of(work, "ours", train_ours, steps=40, seed=0)["seconds"] / 40
    for share in (1 / 3, 2 / 3, 1):  # of the peer's time, until we are level
        steps = int(share * seconds / our_step) // 10 * 10
        ours = [result_of(work, "ours", train_ours, steps=steps, seed=seed) for seed in SEEDS]
        difference = by_seed_and_document(ours) - by_seed_and_document(theirs)
        line = {
            "our_steps": steps,
            "share_of_time": round(statistics.mean(each["seconds"] for each in ours) / seconds, 2),
        }
        line |= {"acceptance_length": shown(by_seed_and_document(ours)), "difference": shown(difference)}
        print(json.dumps(line, ensure_ascii=False), flush=True)
        if difference.mean() >= 0:
            return


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peers", nargs="*", default=list(RECIPES), metavar="PEER", help=", ".join(RECIPES))
    parser.add_argument("--work", type=Path, required=True)
    options = parser.parse_args()
    pick_device("cpu")
    torch.set_num_threads(1)
    for peer in options.peers:
        race(options.work, peer)


if __name__ == "__main__":
    main()
