"""Encodes records on all cores, and yields the results in the records' order.

Templates run in Python, so the workers are processes and not threads. Starting them takes seconds, so by default
this process begins alone, and starts them only if the data proves large.
"""

import multiprocessing
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from datetime import date

import numpy as np

from dflash_extract.checkpoint.pretrained import PretrainedTarget
from dflash_extract.inputs.records import Record
from dflash_extract.settings import DataSettings
from dflash_extract.tokenise.counts import RecordCounts
from dflash_extract.tokenise.encoder import Encoded, Encoder
from dflash_shared.errors import DFlashError
from dflash_shared.processes import end_with_parent
from dflash_shared.terminal import progress

Job = Callable[[Encoder, Record], Encoded]  # `Encoder.documents`, with any options

_ALONE_SECONDS = 5.0  # about what starting the workers takes

_worker_encoder: Encoder | None = None  # set only in a worker process


def encode_and_count(
    records: Iterable[Record], encoder: Encoder, job: Job, counts: RecordCounts, is_counted: np.ndarray | None = None
) -> Iterator[Encoded]:
    """Encode the records under a progress bar, and count their faults and warnings. Stop early if all are unusable.

    is_counted: [records], if only some belong in the counts.
    """
    with progress("tokenise", None, "records") as advance:
        for number, encoded in enumerate(encode_in_order(records, encoder, job)):
            if is_counted is None or is_counted[number]:
                counts.add(encoded.record, encoded.fault, encoded.warnings)
            if counts.is_hopeless:
                return
            advance(1)
            yield encoded


def encode_in_order(records: Iterable[Record], encoder: Encoder, job: Job) -> Iterator[Encoded]:
    """Yield `job(encoder, record)` for each record, on as many processes as `--tokenise-workers` asks for."""
    records = iter(records)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    workers = encoder.settings.tokenise_workers or cores or 1
    if workers == 1 or not encoder.settings.tokenise_workers:
        seconds = 0.0
        for number, record in enumerate(records):
            began = time.monotonic()
            encoded = job(encoder, record)
            if number > 0:  # the first loads the tokenizer, which says nothing of the data's size
                seconds += time.monotonic() - began
            yield encoded
            if workers > 1 and seconds > _ALONE_SECONDS:
                break
        else:
            return

    # A fork of this process would inherit its threads' locks. A fork server imports once for all workers.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "transformers.models.auto.tokenization_auto"])
    # The workers must see the same commit of the model, and the same date, as this process.
    settings = encoder.settings.model_copy(update={"revision": encoder.pretrained.revision})
    setup = (settings, encoder.pretrained.today, encoder.max_length)
    pool = ProcessPoolExecutor(workers, mp_context=context, initializer=end_with_parent)
    in_flight: deque[Future[list[Encoded]]] = deque()
    try:
        for chunk in _chunks(records):
            in_flight.append(pool.submit(_encode_chunk, job, chunk, *setup))
            if len(in_flight) > 2 * workers:  # enough to keep them busy, without reading all the data into memory
                yield from in_flight.popleft().result()
        while in_flight:
            yield from in_flight.popleft().result()
    except BrokenProcessPool:
        raise DFlashError("a tokenising process died; if memory is short, lower --tokenise-workers") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _encode_chunk(job: Job, chunk: list[Record], settings: DataSettings, today: date, length: int) -> list[Encoded]:
    """The first chunk builds the encoder, since the pool takes an error in its initializer for the worker's death."""
    global _worker_encoder
    if _worker_encoder is None:
        pretrained = PretrainedTarget(settings)
        pretrained.today = today
        _worker_encoder = Encoder(pretrained, settings, length)
    return [job(_worker_encoder, record) for record in chunk]


def _chunks(records: Iterator[Record]) -> Iterator[list[Record]]:
    chunk: list[Record] = []
    characters = 0
    for record in records:
        chunk.append(record)
        text = record.content if isinstance(record.content, str) else ""
        has_images = '"image' in text or (isinstance(record.content, dict) and {"image", "images"} & {*record.content})
        characters += len(text) + (1 << 16 if has_images else 0)  # the result holds its images
        if len(chunk) == 128 or characters > 1 << 20:
            yield chunk
            chunk = []
            characters = 0
    if chunk:
        yield chunk
