"""Runs every command on forged stores, under a memory limit. Each must succeed or end in one sentence.

python tests/bench/fuzz.py FOLDER [--first SEED] [--count N] [--only read,info,verify]
"""

import argparse
import faulthandler
import resource
import shutil
import sys
import traceback
from collections import Counter
from pathlib import Path

from typer.testing import CliRunner

sys.path.insert(0, str(Path(__file__).parents[1]))
from dflash_shared import open_store
from support.forgery import forge, originals, read_everything, survives
from support.helpers import SMALL_DRAFTER, arguments, extract, make_target, train, write_rows

MEMORY_BYTES = 6 << 30
HANG_SECONDS = 60


def succeeds(program, *words, **flags):
    result = CliRunner().invoke(program.app, arguments(*words, **flags), catch_exceptions=False)
    assert "\x1b" not in result.output, "it prints a control code"
    assert not result.exit_code or result.stderr.splitlines()[-1].startswith("error: "), result.output
    return not result.exit_code


def commands(store, out, drafter, target=None, data=None):
    flags = SMALL_DRAFTER | {"steps": 1, "head_dim": 32}
    return {
        "read": lambda: survives(lambda: read_everything(store)),
        "info": lambda: succeeds(extract, "info", store),
        "verify": lambda: succeeds(extract, "verify", store),
        "convert": lambda: succeeds(extract, "convert", store, out / "copy"),
        "recode": lambda: succeeds(extract, "convert", store, out / "small", codec="int2"),
        "subset": lambda: succeeds(extract, "convert", store, out / "subset", sample=3, anonymise=True),
        "run": lambda: succeeds(train, "run", store=store, out=out / "run", **flags),
        "eval": lambda: succeeds(train, "eval", drafter, store=store, split="all"),
        "export": lambda: succeeds(train, "export", out / "run", out=out / "drafter", draft_vocab=64),
        "as-data": lambda: succeeds(extract, "run", model=target, data=store, store=out / "again", plan_only=True),
        "card": lambda: succeeds(extract, "info", store, card=True, describe_data=True),
        "remove": lambda: succeeds(extract, "remove", store, data=data, model=target, yes=True),
    }


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--only", help="Names of the commands to run, with commas.")
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    stores = originals(options.folder / "originals")
    for number, store in enumerate(stores):
        assert commands(store, options.folder / f"drafters/{number}", None)["run"]()

    target = make_target(options.folder / "target", hidden_size=16)  # that of the stores
    first = open_store(stores[0])[0]
    row = {"input_ids": first.tokens.tolist(), "loss_mask": first.loss_mask.tolist()}
    data = write_rows(options.folder / "first.jsonl", [row])

    outcomes = Counter()
    case = options.folder / "case"
    for seed in range(options.first, options.first + options.count):
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        number = seed % len(stores)
        change = forge(stores[number], case / "store", seed)
        drafter = options.folder / f"drafters/{number}/run"
        for name, work in commands(case / "store", case / "out", drafter, target, data).items():
            if options.only and name not in options.only.split(","):
                continue
            try:
                outcomes["succeeded" if work() else "refused"] += 1
            except Exception:
                outcomes["failed"] += 1
                print(f"{change}\n{name}: {traceback.format_exc(-2)[-500:]!a}\n", flush=True)
        written = {path.name for path in (*case.iterdir(), *case.glob("out/*"))}
        assert written <= {"store", "out", "copy", "small", "subset", "run", "drafter", "again"}, change
        shutil.rmtree(case)
        if seed % 100 == 99:
            print(f"up to seed {seed}: {dict(outcomes)}", flush=True)
    print(f"{dict(outcomes)}, peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB")
    sys.exit(outcomes["failed"] > 0)


if __name__ == "__main__":
    main()
