"""What each codec costs a drafter, on the test set and with paired seeds. docs/results.md reports it.

    python tests/bench/codec_study.py --work FOLDER [ARM=SEEDS ...]

FOLDER is what small.py's data stage filled. An arm is a codec or `control`. bf16 and one other need
several seeds. Finished work is kept in FOLDER/codecs; delete that after a change to the code or the drafter.
"""

import argparse
import json
import math
from pathlib import Path

import numpy as np
import torch
from small import HERE, call

from dflash_shared import open_store
from dflash_shared.devices import pick_device
from dflash_train.evaluate import replay, replayable
from dflash_train.loading import load_drafter

ARMS = ["bf16=3", "int4=3", "joint=3", "int8=1", "int2=1", "control=1"]
STUDENT = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776, 5: 2.571, 6: 2.447}  # the 97.5% point, by degrees of freedom


def judged(work, arm, seed):
    """`[documents, 4]`: tokens, steps, summed loss and slots on the test set."""
    store, run = work / "corpus", work / "codecs" / f"{arm}-{seed}"
    file = run.with_suffix(".json")
    if not file.exists():
        if arm not in ("bf16", "control"):
            store = work / "codecs" / arm
            call("dflash-extract", "convert", work / "corpus", store, "--codec", arm)
        flags = ("--store", store, "--out", run, "--seed", seed, *["--control"] * (arm == "control"))
        call("dflash-train", "run", "--config", HERE / "codec_study.toml", *flags)
        test = open_store(work / "test")
        ends = test.ends(pick_device("cpu"), torch.float32)
        documents = replay(load_drafter(run).drafter, test, replayable(test, "val", None), *ends)
        file.write_text(json.dumps([(each.tokens, len(each.steps), each.loss, each.slots) for each in documents]))
    return np.array(json.loads(file.read_text()))


def differences(own, baseline, documents=slice(None)):
    """By seed. Both `[seeds, documents, 2]`, the two terms of a ratio."""
    return np.divide(*own[:, documents].sum(1).T) - np.divide(*baseline[: len(own), documents].sum(1).T)


def compare(own, baseline, spread):
    """The 95% interval is over seeds and documents. spread: of a paired difference, for an arm with one seed."""
    by_seed, draws = (
        differences(own, baseline),
        np.random.default_rng(0).integers(own.shape[1], size=(2000, own.shape[1])),
    )
    over_documents = 1.96 * np.std([differences(own, baseline, draw).mean() for draw in draws])
    deviation, freedom = (by_seed.std(ddof=1), len(own) - 1) if len(own) > 1 else spread
    over_seeds = STUDENT[min(freedom, max(STUDENT))] * deviation / math.sqrt(len(own))
    return {"difference": by_seed.mean(), "plus_or_minus": math.hypot(over_documents, over_seeds)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("arms", nargs="*", default=ARMS, metavar="ARM=SEEDS")
    parser.add_argument("--work", type=Path, required=True)
    options = parser.parse_args()
    arms = {
        arm: np.stack([judged(options.work, arm, seed) for seed in range(int(seeds))])
        for arm, seeds in (each.split("=") for each in options.arms)
    }
    results = {arm: {} for arm in arms}
    for name, terms in (("acceptance_length", slice(0, 2)), ("loss", slice(2, 4))):
        exact = arms["bf16"][..., terms]
        repeated = [differences(own[..., terms], exact) for arm, own in arms.items() if len(own) > 1 and arm != "bf16"]
        freedom = sum(len(each) - 1 for each in repeated)
        pooled = math.sqrt(sum(each.var() * len(each) for each in repeated) / freedom), freedom
        for arm, own in arms.items():
            by_seed = np.divide(*own[..., terms].sum(1).T)
            results[arm][name] = {"by_seed": by_seed.tolist()} | compare(own[..., terms], exact, pooled)
    for arm, result in results.items():
        print(json.dumps({arm: result}))


if __name__ == "__main__":
    main()
