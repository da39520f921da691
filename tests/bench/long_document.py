"""Time and peak memory of extraction, training and `eval` for one long document. docs/results.md reports it.

    python tests/bench/long_document.py [--tokens 1024 12288 131072]

The target is a tiny random hybrid. A document's last 1,000 tokens are its answer. Each command is a new process with
one thread, so its figures include the interpreter and the imports, as the shortest document shows.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from support.helpers import arguments, make_target, write_rows
from support.processes import BIN

ANSWER_TOKENS = 1000
YARN = '{"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 32768}'


def measured(program, *words, **flags):
    """Return the command's CPU seconds and its peak memory, as a table's cell."""
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    command = arguments(BIN / program, *words, device="cpu", **flags)
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            sys.exit(log.read())
    return f"{usage.ru_utime + usage.ru_stime:.0f} s, {usage.ru_maxrss * 1024 / 1e6:,.0f} MB"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1024, 12288, 131072])
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
        model = make_target(work / "target", "qwen3_5_text", max_position_embeddings=max(options.tokens), **heads)
        print("| Tokens | Extraction | Three steps of training | `eval` |\n|---|---|---|---|")
        for tokens in options.tokens:
            mask = [0] * (tokens - ANSWER_TOKENS) + [1] * ANSWER_TOKENS
            row = {"input_ids": random.Random(0).choices(range(4, 260), k=tokens), "loss_mask": mask}
            data = write_rows(work / "data.jsonl", [row])
            store = work / f"store{tokens}"
            run = work / f"run{tokens}"
            cells = [
                measured("dflash-extract", "run", model=model, data=data, store=store, max_length=tokens),
                measured("dflash-train", "run", store=store, out=run, steps=3, rope_scaling=YARN),
                measured("dflash-train", "eval", run, store=store, split="train"),
            ]
            print(f"| {tokens:,} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
