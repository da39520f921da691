"""How well the codecs decode held-out answers behind a long system prompt, and appended text of another kind.

    python tests/bench/calibration.py --work FOLDER --maths answers.jsonl

`--maths` holds SmolLM2's token rows. The appended text is Python's standard library. It takes ten minutes on one core.
"""

import argparse
import json
import sys
import sysconfig
from pathlib import Path

import torch
from transformers import AutoTokenizer

sys.path.insert(0, str(Path(__file__).parent.parent))

from dflash_shared import open_store
from support.helpers import REAL_MODEL, ROOT, extract, read_lines, write_rows

DOCUMENTS, SYSTEM_TOKENS, CODE_TOKENS = 160, 1500, 200
CODINGS = {"int4": {"codec": "int4"}, "bits-1.5": {"bits": 1.5}, "bits-1": {"bits": 1}}


def write_data(options):
    tokenizer = AutoTokenizer.from_pretrained(REAL_MODEL)
    system = tokenizer.encode("<|im_start|>system\n" + (ROOT / "LICENSE").read_text())[:SYSTEM_TOKENS]
    maths = [
        {"input_ids": system + row["input_ids"], "loss_mask": [0] * len(system) + row["loss_mask"]}
        for row in read_lines(options.maths)[:DOCUMENTS]
    ]
    modules = [file for file in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")) if file.stat().st_size > 8000]
    texts = [file.read_text()[start : start + 3000] for file in modules for start in (2000, 5000)]
    tokens = [tokenizer.encode(text)[:CODE_TOKENS] for text in texts[:DOCUMENTS]]
    code = [{"input_ids": ids, "loss_mask": [0] * 8 + [1] * (len(ids) - 8)} for ids in tokens]
    return write_rows(options.work / "maths.jsonl", maths), write_rows(options.work / "code.jsonl", code)


def decibels(store, source):
    """Signal over error of held-out answers, each channel standardised by those answers' own mean and deviation."""
    exact = torch.cat([each.hidden[each.loss_mask] for each in store.documents("val") if each.source == source])
    codec = store.documents("train")[0 if source == "maths" else -1].codec
    error = (codec.decode(codec.encode(exact)) - exact) / exact.std(0)
    return round(-10 * float(error.square().mean().log10()), 2)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--maths", type=Path, required=True)
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    maths, code = write_data(options)
    flags = {"model": REAL_MODEL, "store": options.work / "exact", "codec": "bf16", "top_k": 0, "val_fraction": 0.1}
    extract("run", data=maths, **flags)
    extract("run", data=code, append=True, **flags)
    for name, coding in CODINGS.items():
        extract("convert", flags["store"], options.work / name, **coding)
        store = open_store(options.work / name)
        print(json.dumps({"coding": name} | {source: decibels(store, source) for source in ("maths", "code")}))


if __name__ == "__main__":
    main()
