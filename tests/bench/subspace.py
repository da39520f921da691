"""What it costs that `fc` is served directions which a `--bits` store drops.

    python tests/bench/subspace.py --work FOLDER

FOLDER/exact is a store with `--codec bf16` and a validation split. The test bed's drafter is trained on its coded
copies. Each run is replayed on the exact held-out states twice: with `fc` as the optimiser left it, and restricted to
the codec's subspace. The same command again skips work that is done.
"""

import argparse
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).parent.parent))

from dflash_shared import open_store
from dflash_train import api
from dflash_train.evaluation.replay import replay, replayable
from dflash_train.evaluation.scores import Scores, contributions, estimate
from dflash_train.training.subspace import restricted
from support import helpers
from support.helpers import ROOT, extract

BED = {"config": ROOT / "docs/studies/bed.toml", "precision": "bfloat16", "steps": 400}
BITS = (0.25, 0.6)
SEEDS = (0, 1, 2)


@torch.no_grad()
def score(run, store, restrict_to=None):
    """Return each held-out document's tokens, verifying passes, summed loss and slots: `[4, documents]`."""
    file = run.with_name(f"{run.name}-{'restricted' if restrict_to else 'as-trained'}.json")
    if not file.exists():
        drafter = api.load_drafter(run)
        if restrict_to:
            codec = open_store(restrict_to).parts[0].codec("train", drafter.config.layers)
            drafter.fc.weight.copy_(restricted(drafter.fc.weight, drafter.input_scale, [codec]))
        embedding, head = store.embedding_and_lm_head(torch.device("cpu"), torch.bfloat16)
        documents = replay(drafter, store, replayable(store, "val"), embedding, head)
        file.write_text(Scores(documents=documents).model_dump_json())
    documents = Scores.model_validate_json(file.read_text()).documents
    return np.array([(each.tokens, each.steps, each.loss, sum(each.sampled)) for each in documents]).T


def figures(scores):
    """Return the contributions to the acceptance length and to the loss: `[2, seeds, documents]`."""
    tokens, steps, loss, slots = np.stack(scores, axis=1)
    return np.stack([contributions(tokens, steps), contributions(loss, slots)])


def print_row(name, as_trained, changed=None):
    cells = [name]
    for figure, values in enumerate(as_trained):
        change = None if changed is None else estimate(changed[figure] - values)
        cells += [f"{values.mean():.3f}", f"{change.value:+.4f} ± {change.margin:.4f}" if change else ""]
    print("| " + " | ".join(cells) + " |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--work", type=Path, required=True)
    work = parser.parse_args().work
    torch.set_num_threads(1)
    exact = open_store(work / "exact")

    def train(name, seed, **settings):
        out = work / "subspace" / f"{name}-seed-{seed}"
        with mock.patch("dflash_train.training.train.restrict_fc"):  # which `api.train`'s child process would not see
            helpers.train("run", out=out, seed=seed, **BED | settings)
        return out

    print("| Run | Acceptance length | Change if restricted | Loss | Change if restricted |\n|---|---|---|---|---|")
    start = train("exact", 0, store=work / "exact")
    print_row("exact", figures([score(start, exact)]))
    print_row("control", figures([score(train("control", 0, store=work / "exact", control=True), exact)]))
    variants = {
        "adamw": {"optimizer": "adamw", "lr": 1e-3},  # the best learning rate of docs/studies/rates.toml
        "init": {"init": start, "steps": 100, "lr": 2e-3},
        "muon": {},
    }
    for bits in BITS:
        coded = work / f"bits-{bits}"
        if not coded.exists():
            extract("convert", work / "exact", coded, bits=bits)
        for name, settings in variants.items():
            runs = [train(f"{name}-{bits}", seed, store=coded, **settings) for seed in SEEDS]
            as_trained = figures([score(run, exact) for run in runs])
            print_row(f"{name}, {bits} bits", as_trained, figures([score(run, exact, coded) for run in runs]))


if __name__ == "__main__":
    main()
