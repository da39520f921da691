"""What the loader spends on one of the 27B recipe's rows.

    python tests/bench/loader.py

The store is synthetic, in `int4`, and in the page cache. A plain copy stands in for pinning, which needs a GPU.
"""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parent.parent))

from bench.synthetic import recipe_store
from dflash_shared.devices import pick_device
from dflash_train.data.batches import Batches, prefetch, teacher_arrays
from dflash_train.run.resolve import resolve
from dflash_train.settings import TrainSettings

STEPS = range(1, 41)


def cpu_ms(work):
    """The median over the steps, summed over all threads."""
    times = []
    for step in STEPS:
        began = time.process_time()
        work(step)
        times.append(time.process_time() - began)
    return round(1e3 * statistics.median(times), 1)


def main():
    pick_device("cpu")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        store = recipe_store(Path(folder), shards=8)
        settings = resolve(TrainSettings(store=folder, out="unused", rows_per_step=1, train_vocab=32768), store)
        batches = Batches(store, settings)
        (row,) = batches(1)

        def read(step):
            batches.order.selection.read_many(batches.order.documents(step), settings.layers, teacher_arrays(settings))

        figures = {
            "read": cpu_ms(read),
            "whole_row": cpu_ms(batches),
            "copy": cpu_ms(lambda _: row.mapped(torch.clone)),
        }
        began = time.perf_counter()
        for _ in prefetch(lambda step: batches(step)[0].mapped(torch.clone), STEPS, settings.prefetch):
            pass
        wall_ms = round(1e3 * (time.perf_counter() - began) / len(STEPS), 1)
    print(json.dumps({"cpu_ms": figures, "wall_ms_with_prefetch": wall_ms}))


if __name__ == "__main__":
    main()
