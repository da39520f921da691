"""One GPU's peak memory in the 27B recipe's training step and in its validation, calculated from traces at full size.

    python tests/bench/trace_validation.py [--tokens 8192 16384] [--gpus 8] [--set fsdp=true] ...

Both see one document of that length, all of which is answer. No GPU is needed.
"""

import argparse
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from support.traced_validation import peak_bytes, recipe_store


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, nargs="+", default=[8192, 16384])
    parser.add_argument("--answer", type=int, help="only so many of the last tokens are answer, which is quicker")
    parser.add_argument("--gpus", type=int, default=8)
    parser.add_argument("--set", action="append", default=[], metavar="SETTING=VALUE", help="in place of the recipe's")
    options = parser.parse_args()
    changes = dict(each.split("=") for each in options.set)
    for tokens in options.tokens:
        with tempfile.TemporaryDirectory() as folder:
            store = recipe_store(Path(folder), tokens)
            step, validation = peak_bytes(store, options.gpus, options.answer or tokens, **changes)
        print(f"{tokens:,} tokens: step {step / 1e9:.1f} GB, validation {validation / 1e9:.1f} GB", flush=True)


if __name__ == "__main__":
    main()
