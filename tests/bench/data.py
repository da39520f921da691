"""Make the small stores that several benchmarks read. bed.py makes the larger test bed.

    python tests/bench/data.py --work FOLDER [--gsm8k HUB_ID_OR_FILE] [STORE ...]

The stores are corpus, val, test and code. Each holds the target's own answers, which are also left in
FOLDER/STORE.jsonl. The same command again skips work that is done.

The first three hold 1,024, 160 and 500 questions from GSM8K's training split, and code holds requests for functions of
Python's standard library. Answers are greedy and cut at 128 tokens. They can change at a near-tie, so the stores do not
repeat bit for bit.
"""

import argparse
import importlib
import inspect
import json
import random
import sys
from collections import defaultdict
from pathlib import Path

from transformers import AutoTokenizer

sys.path.insert(0, str(Path(__file__).parent.parent))

from dflash_extract.inputs.files import read_records
from dflash_extract.inputs.sources import data_files
from dflash_extract.settings import DataSettings
from dflash_shared import DFlashError
from support.helpers import REAL_MODEL, chat, extract, write_rows

GSM8K = "openai/gsm8k"
GSM8K_QUESTIONS = 7473  # in its training split
ANSWER_TOKENS = 128

# The corpus has the first 128 questions of each of these lengths, counted in tokens with the chat template.
CORPUS_PROMPT_LENGTHS = (72, 75, 76, 77, 78, 79, 80, 81)
QUESTIONS_OF_EACH_LENGTH = 128

MODULES = "calendar difflib fnmatch gzip heapq inspect ipaddress operator os pydoc shutil statistics textwrap threading"

EXTRACTION_FLAGS = {
    "corpus": {"codec": "bf16", "final_hidden": True},
    "val": {"val_fraction": 1, "top_k": 0},
    "test": {"val_fraction": 1},
    "code": {"val_fraction": 0.3},
}


def read_gsm8k(source):
    """Return the questions of GSM8K's training split, in order. `source` is anything that `--data` takes."""
    settings = DataSettings(model=REAL_MODEL, data=[source], data_config="main")
    with data_files(settings) as files:
        questions = [row.fields().get("question") for row in read_records(files, settings)]
    distinct = set(questions) - {None}
    if len(questions) != GSM8K_QUESTIONS or len(distinct) != GSM8K_QUESTIONS:
        raise DFlashError(
            f"{source} has {len(distinct):,} different questions in {len(questions):,} rows; "
            f"give GSM8K's training split, which has {GSM8K_QUESTIONS:,}"
        )
    return questions


def split_gsm8k(questions):
    """Return the questions of each store. `corpus`, `val` and `test` have none in common."""
    tokenizer = AutoTokenizer.from_pretrained(REAL_MODEL)
    by_length = defaultdict(list)
    for question in questions:
        prompt = tokenizer.apply_chat_template(chat(question)["messages"], add_generation_prompt=True)
        by_length[len(prompt["input_ids"])].append(question)

    chosen = set()
    for length in CORPUS_PROMPT_LENGTHS:
        chosen.update(by_length[length][:QUESTIONS_OF_EACH_LENGTH])
    corpus = [question for question in questions if question in chosen]
    others = [question for question in questions if question not in chosen]
    return {"corpus": corpus, "val": others[-160:], "test": others[:500]}


def code_requests():
    """Return a second domain: requests to write functions of Python's library, made from their docstrings."""
    requests = set()
    for module in MODULES.split():
        for name, function in inspect.getmembers(importlib.import_module(module), inspect.isroutine):
            docstring = inspect.getdoc(function) or ""
            summary = docstring.partition("\n")[0]
            if not name.startswith("_") and summary.endswith("."):
                requests.add(f"Write a Python function {name}. {summary}")
    return random.Random(0).sample(sorted(requests), 192)


def make_store(name, questions, work, dtype):
    prompts = write_rows(work / f"{name}_prompts.jsonl", [chat(question) for question in questions])
    answers = work / f"{name}.jsonl"
    extract("generate", model=REAL_MODEL, data=prompts, out=answers, max_new_tokens=ANSWER_TOKENS, dtype="float32")
    extract("run", model=REAL_MODEL, data=answers, store=work / name, dtype=dtype, **EXTRACTION_FLAGS[name])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stores", nargs="*", default=list(EXTRACTION_FLAGS), metavar="STORE")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--gsm8k", default=GSM8K, help=f"a Hub id, or a file of its training split (default: {GSM8K})")
    parser.add_argument("--dtype", default="bfloat16", help="float32 is faster on a CPU with no bfloat16 instructions")
    options = parser.parse_args()
    for name in options.stores:
        if name not in EXTRACTION_FLAGS:
            parser.error(f"{name} is not a store; choose from {', '.join(EXTRACTION_FLAGS)}")

    try:
        questions = split_gsm8k(read_gsm8k(options.gsm8k))
    except DFlashError as error:
        sys.exit(f"error: {error}")
    questions["code"] = code_requests()

    options.work.mkdir(parents=True, exist_ok=True)
    for name in options.stores:
        make_store(name, questions[name], options.work, options.dtype)
        print(json.dumps({name: extract.json("info", options.work / name)}), flush=True)


if __name__ == "__main__":
    main()
