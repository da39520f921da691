"""Make the test bed, a setting in which the target's states matter to a drafter. docs/results.md uses it.

    python tests/bench/bed.py --work FOLDER [--model TARGET] [--gsm8k HUB_ID_OR_FILE] [STORE ...]

The stores are train, tune, test and, if it is named, more, which is further training data. Each has two sources, maths
and code, with the target's own answers and exact states. No prompt is in two of them, and every target gets the same
prompts. The same command again skips work that is done.

The maths prompts are questions from GSM8K's training split. The code prompts ask for functions of Python's standard
library, and are made from their docstrings. Answers are greedy and cut at 128 tokens. Choose settings on tune, and
report on test.

The published figures used the library of Python 3.11.7, and another version draws other prompts. A greedy answer can
also change at a near-tie, so the stores do not repeat bit for bit. The figures on codecs, the race and
docs/studies/speed.toml used `--dtype bfloat16`.
"""

import argparse
import ast
import json
import random
import sys
import sysconfig
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from bench.data import ANSWER_TOKENS, GSM8K, read_gsm8k, split_gsm8k
from dflash_shared import DFlashError
from support.helpers import REAL_MODEL, chat, extract, write_rows

HELD_OUT = {"tune": 100, "test": 300}  # prompts of each source
TRAINED_CODE_PROMPTS = 1536
MORE_PROMPTS = 2000  # of each source, or as many as are left
EXTRACTION_FLAGS = {
    "train": {"codec": "bf16", "val_fraction": 0, "shard_tokens": 16384, "final_hidden": True},
    "tune": {"val_fraction": 1, "top_k": 0},
    "test": {"val_fraction": 1, "top_k": 0},
    "more": {"codec": "bf16", "val_fraction": 0, "shard_tokens": 16384},
}
FEWEST_WORDS = 5  # a shorter summary says too little to ask for a function by


def code_requests():
    """Return requests to write the functions of Python's library, made from the first lines of their docstrings."""
    library = Path(sysconfig.get_path("stdlib"))
    name_by_summary = {}
    for file in sorted([*library.glob("*.py"), *library.glob("*/*.py")]):
        if file.parent.name in ("test", "site-packages"):
            continue
        for node in ast.walk(ast.parse(file.read_bytes())):
            if not isinstance(node, ast.FunctionDef) or node.name.startswith("_"):
                continue
            summary = (ast.get_docstring(node) or "").partition("\n")[0]
            if summary.endswith(".") and len(summary.split()) >= FEWEST_WORDS:
                name_by_summary.setdefault(summary, node.name)
    return [f"Write a Python function {name}. {summary}" for summary, name in name_by_summary.items()]


def code_prompts():
    """Draw each store's requests at random, with none in common."""
    counts = HELD_OUT | {"train": TRAINED_CODE_PROMPTS}
    requests = code_requests()
    drawn = random.Random(0).sample(requests, sum(counts.values()))
    left = sorted(set(requests) - set(drawn))
    return {store: [drawn.pop() for _ in range(count)] for store, count in counts.items()} | {"more": some_of(left)}


def some_of(prompts):
    return random.Random(0).sample(prompts, min(MORE_PROMPTS, len(prompts)))


def maths_prompts(questions):
    split = split_gsm8k(questions)
    return {
        "train": split["corpus"],
        "tune": split["val"][: HELD_OUT["tune"]],
        "test": split["test"][: HELD_OUT["test"]],
        "more": some_of(sorted(set(questions).difference(*split.values()))),
    }


def make_store(store, prompts_by_source, options):
    work = options.work
    sources = []
    for source, prompts in prompts_by_source.items():
        questions = write_rows(work / f"{store}_{source}_prompts.jsonl", [chat(prompt) for prompt in prompts])
        answers = work / f"{store}_{source}.jsonl"
        extract("generate", model=options.model, data=f"{source}={questions}", out=answers,
                max_new_tokens=ANSWER_TOKENS, dtype=options.dtype, batch_size=128)  # fmt: skip
        sources += ["--data", f"{source}={answers}"]
    extract("run", *sources, model=options.model, store=work / store, dtype=options.dtype, **EXTRACTION_FLAGS[store])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stores", nargs="*", default=["train", "tune", "test"], metavar="STORE")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--model", default=REAL_MODEL, help="one of the SmolLM2 models, which share a tokenizer")
    parser.add_argument("--gsm8k", default=GSM8K, help=f"a Hub id, or a file of its training split (default: {GSM8K})")
    parser.add_argument("--dtype", default="float32", help="bfloat16 is faster on a CPU with instructions for it")
    options = parser.parse_args()
    for store in options.stores:
        if store not in EXTRACTION_FLAGS:
            parser.error(f"{store} is not a store; choose from {', '.join(EXTRACTION_FLAGS)}")

    try:
        maths = maths_prompts(read_gsm8k(options.gsm8k))
    except DFlashError as error:
        sys.exit(f"error: {error}")
    code = code_prompts()

    options.work.mkdir(parents=True, exist_ok=True)
    for store in options.stores:
        make_store(store, {"maths": maths[store], "code": code[store]}, options)
        print(json.dumps({store: extract.json("info", options.work / store)}), flush=True)


if __name__ == "__main__":
    main()
