"""What each codec costs a drafter, on the test set and with paired seeds. docs/results.md reports it.

    python tests/bench/codec_study.py --work FOLDER [ARM=SEEDS ...]

FOLDER is what small.py's data stage filled. An arm is a codec or `control`. Finished work is kept.
"""

import argparse
import json
import math
from pathlib import Path

import numpy as np
import torch
from small import HERE, call

from dflash_shared import open_store
from dflash_train.evaluate import replay, replayable
from dflash_train.loading import load_drafter

ARMS = ["bf16=3", "int4=3", "joint=3", "int8=1", "int2=1", "control=1"]
STUDENT = {2: 12.706, 3: 4.303, 4: 3.182, 5: 2.776}  # the 97.5% point, by the number of seeds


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
        ends = test.ends(torch.device("cpu"), torch.float32)
        documents = replay(load_drafter(run).drafter, test, replayable(test, "val", None), *ends)
        file.write_text(json.dumps([(each.tokens, len(each.steps), each.loss, each.slots) for each in documents]))
    return np.array(json.loads(file.read_text()))


def compare(own, baseline):
    """Both `[seeds, documents, 2]`, the two terms of a ratio. The 95% interval is over seeds and documents."""

    def differences(documents):
        one, other = own[:, documents].sum(1), baseline[:, documents].sum(1)
        return one[:, 0] / one[:, 1] - other[:, 0] / other[:, 1]

    seeds, count = own.shape[:2]
    by_seed = differences(slice(None))
    over_documents = np.std(
        [differences(d).mean() for d in np.random.default_rng(0).integers(count, size=(2000, count))]
    )
    over_seeds = STUDENT[seeds] * by_seed.std(ddof=1) / math.sqrt(seeds) if seeds > 1 else 0.0
    return {"difference": by_seed.mean(), "plus_or_minus": math.hypot(1.96 * over_documents, over_seeds)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("arms", nargs="*", default=ARMS, metavar="ARM=SEEDS")
    parser.add_argument("--work", type=Path, required=True)
    options = parser.parse_args()
    for arm, seeds in (each.split("=") for each in options.arms):
        own, exact = (np.stack([judged(options.work, n, seed) for seed in range(int(seeds))]) for n in (arm, "bf16"))
        result = {}
        for name, terms in (("acceptance_length", slice(0, 2)), ("loss", slice(2, 4))):
            by_seed = np.divide(*own[..., terms].sum(1).T)
            result[name] = {"mean": by_seed.mean(), "by_seed": by_seed.tolist()}
            result[name] |= compare(own[..., terms], exact[..., terms])
        print(json.dumps({arm: result}), flush=True)


if __name__ == "__main__":
    main()
