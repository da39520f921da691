"""The CPU time of `eval` on one long document, all of which is answer.

    python tests/bench/long_eval.py [--tokens 2048 8192 20480] [--width 64] [--set sliding_layers=2] ...

The drafter has the small defaults, and one step of training on random states.
"""

import argparse
import tempfile
import time
from pathlib import Path

import torch
from synthetic import synthetic_store

from dflash_train.evaluation.evaluate import evaluate
from dflash_train.settings import EvalSettings, TrainSettings
from dflash_train.training.train import train


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, nargs="+", default=[2048, 8192, 20480])
    parser.add_argument("--width", type=int, default=64, help="the target's")
    parser.add_argument("--set", action="append", default=[], metavar="SETTING=VALUE", help="of the drafter")
    options = parser.parse_args()
    torch.set_num_threads(1)
    changes = dict(each.split("=") for each in options.set)
    shape = {"width": options.width, "layers": 5, "codec": "bf16", "shards": 1, "documents_per_shard": 1}

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        short = synthetic_store(folder / "short", length=64, **shape)
        train(TrainSettings(store=short, out=folder / "run", steps=1, loss="ce", device="cpu", **changes))
        for tokens in options.tokens:
            store = synthetic_store(folder / str(tokens), length=tokens, **shape)
            began = time.process_time()
            result = evaluate(str(folder / "run"), EvalSettings(store=store, split="train", device="cpu"))
            seconds = time.process_time() - began
            print(
                f"{tokens:,} tokens: {seconds:.2f} s, {result['steps']:,} steps, loss {result['loss']:.6f}", flush=True
            )


if __name__ == "__main__":
    main()
