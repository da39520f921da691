"""The stores that the other benchmarks and docs/studies/ read. docs/results.md describes them.

    python tests/bench/data.py --corpus CORPUS.jsonl --prompts PROMPTS.jsonl --work FOLDER [STORE ...]

The stores are corpus, few, val, test and code. The same command again skips work that is done.
"""

import argparse
import importlib
import inspect
import json
import random
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from dflash_shared import open_store
from support.helpers import REAL_MODEL, extract, read_lines, write_rows

MODULES = "calendar difflib fnmatch gzip heapq inspect ipaddress operator os pydoc shutil statistics textwrap threading"


def extracted(options, name, data, **flags):
    extract("run", model=REAL_MODEL, data=data, store=options.work / name, dtype=options.dtype, **flags)


def answered(options, name, prompts, **flags):
    asked, answers = write_rows(options.work / f"{name}_prompts.jsonl", prompts), options.work / f"{name}.jsonl"
    extract("generate", model=REAL_MODEL, data=asked, out=answers, max_new_tokens=128)
    extracted(options, name, answers, **flags)


def corpus(options):
    extracted(options, "corpus", options.corpus, codec="bf16", final_hidden=True)


def few(options):
    rows = write_rows(options.work / "few.jsonl", read_lines(options.corpus)[:16])
    extracted(options, "few", rows, codec="bf16", val_fraction=0)


def val(options):
    answered(options, "val", read_lines(options.prompts)[-160:], val_fraction=1, top_k=0)


def test(options):
    answered(options, "test", read_lines(options.prompts)[:500], val_fraction=1)


def code(options):
    """A second domain: requests for the functions of Python's own library."""
    requests = {
        f"Write a Python function {name}. {summary}"
        for module in MODULES.split()
        for name, function in inspect.getmembers(importlib.import_module(module), inspect.isroutine)
        if not name.startswith("_") and (summary := (inspect.getdoc(function) or "").partition("\n")[0]).endswith(".")
    }
    chosen = random.Random(0).sample(sorted(requests), 192)
    answered(options, "code", [{"messages": [{"role": "user", "content": each}]} for each in chosen], val_fraction=0.3)


def require_apart(work):
    seen = set()
    for store in filter(Path.exists, (work / "corpus", work / "val", work / "test")):
        own = {tuple(each.tokens[~each.loss_mask].tolist()) for each in open_store(store).documents()}
        if own & seen:
            sys.exit(f"{len(own & seen)} prompts of {store} are also in another store; give prompts that differ")
        seen |= own


def main():
    makers = {maker.__name__: maker for maker in (corpus, few, val, test, code)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stores", nargs="*", default=list(makers), metavar="STORE")
    parser.add_argument("--corpus", type=Path, required=True, help="token rows to train on")
    parser.add_argument("--prompts", type=Path, required=True, help="at least 660 other prompts")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--dtype", default="bfloat16", help="float32 is faster on a CPU with no bfloat16 instructions")
    options = parser.parse_args()
    if unknown := set(options.stores) - set(makers):
        parser.error(f"{min(unknown)} is not a store; choose from {', '.join(makers)}")
    options.work.mkdir(parents=True, exist_ok=True)
    for name in options.stores:
        makers[name](options)
        print(json.dumps({name: extract.json("info", options.work / name)}), flush=True)
    require_apart(options.work)


if __name__ == "__main__":
    main()
