"""A trained drafter in outside engines, against replay.

    python tests/bench/serving.py --work FOLDER --run RUN ENGINE ...

FOLDER is what data.py filled. The engines are dflash and transformers; `dflash-train bench` has the servers.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModel

sys.path.insert(0, str(Path(__file__).parent.parent))

from dflash_shared import open_store
from dflash_train.evaluation.replay import replay, replayable
from dflash_train.weights.loading import load_drafter
from support.helpers import REAL_MODEL, load_target, train
from support.live import assisted_passes, compare_with_replay


def replay_totals(export, store, documents):
    """Return the tokens that replay produces over all the documents, and the passes of the target that it takes."""
    indices = {document.index for document in documents}
    places = [each for each in replayable(store, "val") if each.index in indices]
    embedding, head = store.embedding_and_lm_head(torch.device("cpu"), torch.float32)
    scores = replay(load_drafter(export).drafter, store, places, embedding, head)
    return sum(score.tokens for score in scores), sum(score.steps for score in scores)


def in_dflash(options, export, store, documents):
    counts = compare_with_replay(export, load_target(REAL_MODEL), store, documents)
    return dict(counts) | {
        "live": counts["tokens"] / counts["steps"],
        "replay": counts["tokens"] / counts["replay_steps"],
        "speed_up": counts["plain_seconds"] / counts["drafted_seconds"],
    }


def in_transformers(options, export, store, documents):
    target = load_target(REAL_MODEL)
    drafter = AutoModel.from_pretrained(export, dtype=torch.float32)
    # assisted_passes raises unless the output is the stored answer.
    live_passes = sum(assisted_passes(target, drafter, document) for document in documents)
    tokens, replay_passes = replay_totals(export, store, documents)
    return {"same_output": len(documents), "live": tokens / live_passes, "replay": tokens / replay_passes}


def main():
    engines = {"dflash": in_dflash, "transformers": in_transformers}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("engines", nargs="+", choices=engines, metavar="ENGINE")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--run", type=Path, required=True)
    parser.add_argument("--documents", type=int, default=8)
    options = parser.parse_args()
    store = open_store(options.work / "test")
    documents = [store.read("val", index, store.layers) for index in range(options.documents)]
    for name in options.engines:
        with tempfile.TemporaryDirectory() as folder:
            train("export", options.run, out=folder, engine=name)
            print(json.dumps({name: engines[name](options, Path(folder), store, documents)}), flush=True)


if __name__ == "__main__":
    main()
