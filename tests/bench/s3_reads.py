"""Shuffled reads of documents from S3, at hidden size 5,120.

    python tests/bench/s3_reads.py s3://BUCKET/PREFIX

It writes a store there if there is none. Besides the throughput, it gives the CPU time of Python's own threads, which
bounds how long reading holds the GIL against training. A file's presigned URL is reused for a while, which hardly
happens in a very large store. So it measures both with and without that.
"""

import json
import random
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

from synthetic import synthetic_store

from dflash_shared import Store, open_store
from dflash_shared.storage.location import Location
from dflash_shared.storage.retry import in_threads
from dflash_shared.store import part

SHAPE = {"width": 5120, "layers": 5, "shards": 2, "documents_per_shard": 12, "length": 1800}
DOCUMENTS_PER_SEQUENCE = 4


def upload_store(address):
    with tempfile.TemporaryDirectory() as folder:
        local = Location(synthetic_store(Path(folder), codec="int4", **SHAPE))
        for key in sorted(local.keys(), key=lambda key: key == "zarr.json"):
            Location(address).write(key, local.read(key))


class TimedStore(Store):
    """Notes the CPU time that each read costs the Python thread that makes it."""

    def __init__(self, parts):
        super().__init__(parts)
        self.thread_seconds = []

    def read(self, *arguments, **options):
        began = time.thread_time()
        document = super().read(*arguments, **options)
        self.thread_seconds.append(time.thread_time() - began)
        return document


def measure(store, order):
    store.thread_seconds.clear()
    stored_bytes = 0
    began = time.perf_counter()
    cpu_began = time.process_time()
    for first in range(0, len(order), DOCUMENTS_PER_SEQUENCE):
        indices = order[first : first + DOCUMENTS_PER_SEQUENCE]
        for document in in_threads(lambda index: store.read("train", index, store.layers), indices, threads=16):
            stored_bytes += sum(array.nbytes for array in document.encoded)
    return {
        "gb_per_second": round(stored_bytes / 1e9 / (time.perf_counter() - began), 3),
        "cpu_ms_per_document": round(1e3 * (time.process_time() - cpu_began) / len(order), 1),
        "python_threads_ms_per_document": round(1e3 * sum(store.thread_seconds) / len(order), 1),
    }


def main(address):
    if Location(address).read("zarr.json") is None:
        upload_store(address)
    store = TimedStore(open_store(address).parts)
    count = store.manifest.splits["train"].documents
    order = random.Random(0).sample(range(count), count)
    measure(store, order)  # the first pass loads the tables and opens the connections
    for _ in range(3):
        print(json.dumps({"reuses_addresses": True} | measure(store, order)), flush=True)
    with mock.patch.object(part, "_MAX_OPEN_URLS", 0):
        for _ in range(3):
            print(json.dumps({"reuses_addresses": False} | measure(store, order)), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
