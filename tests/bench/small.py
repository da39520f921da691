"""The small benchmark: a drafter for SmolLM2, its control, and live decoding. docs/results.md reports it.

    python tests/bench/small.py --corpus CORPUS.jsonl --prompts PROMPTS.jsonl --work FOLDER [STAGE ...]

The stages are data, drafter, control and live. Each prints one JSON line and skips work that is done.
Other benchmarks can use FOLDER/corpus to train from and FOLDER/test, the test set, to judge on.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent))

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEST_PROMPTS, TEST_TOKENS = 500, 128


def call(program, *words):
    command = [Path(sys.executable).with_name(program), *map(str, words)]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(done.returncode)
    return done.stdout


def data(options):
    from dflash_shared import open_store

    corpus, answers, test = options.work / "corpus", options.work / "test.jsonl", options.work / "test"
    call("dflash-extract", "run", "--model", MODEL, "--data", options.corpus, "--store", corpus, "--codec", "bf16")
    limits = ("--limit", TEST_PROMPTS, "--max-new-tokens", TEST_TOKENS)
    call("dflash-extract", "generate", "--model", MODEL, "--data", options.prompts, "--out", answers, *limits)
    call("dflash-extract", "run", "--model", MODEL, "--data", answers, "--store", test, "--val-fraction", 1)
    seen, unseen = (
        {tuple(each.tokens[~each.loss_mask].tolist()) for each in open_store(store).documents()}
        for store in (corpus, test)
    )
    if seen & unseen:
        sys.exit(f"{len(seen & unseen)} test prompts are also in {options.corpus}; give prompts that it lacks")
    return {store.name: json.loads(call("dflash-extract", "info", store, "--json")) for store in (corpus, test)}


def trained(work, name, *flags):
    run = work / name
    fresh, began = not run.exists(), time.monotonic()
    call("dflash-train", "run", "--config", HERE / "small.toml", "--store", work / "corpus", "--out", run, *flags)
    minutes = (time.monotonic() - began) / 60 if fresh else None  # a resumed run's time would be too short
    return {"train_minutes": minutes} | json.loads(
        call("dflash-train", "eval", run, "--store", work / "test", "--json")
    )


def drafter(options):
    return trained(options.work, "drafter")


def control(options):
    return trained(options.work, "control", "--control")


def live(options):
    from dflash_shared import open_store
    from helpers import load_target
    from live import compare_with_replay

    export, test = options.work / "export", open_store(options.work / "test")
    call("dflash-train", "export", options.work / "drafter", "--out", export, "--overwrite")
    documents = (test.read("val", index, test.layers) for index in range(options.live_documents))
    counts = compare_with_replay(export, load_target(MODEL), test, documents)
    return dict(counts) | {
        "agreement": counts["agreeing_steps"] / counts["steps"],
        "live_acceptance_length": counts["tokens"] / counts["steps"],
        "replay_acceptance_length": counts["tokens"] / counts["replay_steps"],
        "speed_up": counts["plain_seconds"] / counts["drafted_seconds"],
    }


def main():
    stages = {stage.__name__: stage for stage in (data, drafter, control, live)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stages", nargs="*", default=list(stages), metavar="STAGE")
    parser.add_argument("--corpus", type=Path, required=True, help="token rows to train on")
    parser.add_argument("--prompts", type=Path, required=True, help="other prompts, the first 500 being the test set")
    parser.add_argument("--work", type=Path, required=True, help="folder for the stores and runs")
    parser.add_argument("--live-documents", type=int, default=12)
    options = parser.parse_args()
    if unknown := set(options.stages) - set(stages):
        parser.error(f"{min(unknown)} is not a stage; choose from {', '.join(stages)}")
    for name in options.stages:
        print(json.dumps({name: stages[name](options)}), flush=True)


if __name__ == "__main__":
    main()
