"""Encodes rows on all cores, and yields the results in the rows' order.

Templates run in Python, so the workers are processes and not threads. Starting them takes seconds, so by default
this process begins alone, and calls on them only if the data proves large.
"""

import multiprocessing
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from datetime import date
from functools import cache

import numpy as np

from dflash_extract.chat.encoder import Encoded, Encoder
from dflash_extract.chat.tally import Tally
from dflash_extract.inputs.rows import InputRow
from dflash_extract.settings import DataSettings
from dflash_extract.target.pretrained import PretrainedTarget
from dflash_shared.errors import DFlashError
from dflash_shared.processes import end_with_parent
from dflash_shared.terminal import progress

Job = Callable[[Encoder, InputRow], Encoded]  # Encoder.documents or Encoder.prompt

_ALONE_SECONDS = 5.0  # about what starting the workers takes
_CHUNK_ROWS = 128
_CHUNK_CHARACTERS = 1 << 20
_CHUNKS_PER_WORKER = 2  # in flight: enough to keep it busy, without reading all the data into memory

_worker_arguments: tuple[DataSettings, date, int]  # set only in a worker process


def encode_and_tally(
    rows: Iterable[InputRow], encoder: Encoder, job: Job, tally: Tally, is_counted: np.ndarray | None = None
) -> Iterator[Encoded]:
    """Encode the rows under a progress bar, and count their faults and remarks. Stop early if all are unusable.

    is_counted: [rows], if only some belong in the tally.
    """
    with progress("tokenise", None, "rows") as advance:
        for number, encoded in enumerate(encode_in_order(rows, encoder, job)):
            if is_counted is None or is_counted[number]:
                tally.add(encoded.row, encoded.fault, encoded.remarks)
            if tally.is_hopeless:
                return
            advance(1)
            yield encoded


def encode_in_order(rows: Iterable[InputRow], encoder: Encoder, job: Job) -> Iterator[Encoded]:
    """Yield `job(encoder, row)` for each row, on as many processes as `--tokenise-workers` asks for."""
    remaining = iter(rows)
    workers = encoder.settings.tokenise_workers
    if not workers:
        workers = _usable_cores()
        if workers > 1:
            yield from _encode_until_workers_pay(remaining, encoder, job)
    if workers == 1:
        for row in remaining:
            yield job(encoder, row)
    else:
        yield from _encode_on_workers(remaining, encoder, job, workers)


def _encode_until_workers_pay(rows: Iterator[InputRow], encoder: Encoder, job: Job) -> Iterator[Encoded]:
    """Encode rows in this process for a few seconds, and leave the rest in the iterator."""
    seconds = 0.0
    for number, row in enumerate(rows):
        began = time.monotonic()
        encoded = job(encoder, row)
        if number > 0:  # the first row loads the tokenizer, which says nothing of the data's size
            seconds += time.monotonic() - began
        yield encoded
        if seconds > _ALONE_SECONDS:
            return


def _encode_on_workers(rows: Iterator[InputRow], encoder: Encoder, job: Job, workers: int) -> Iterator[Encoded]:
    pool = _worker_pool(encoder, workers)
    in_flight: deque[Future[list[Encoded]]] = deque()
    try:
        for chunk in _chunks(rows):
            in_flight.append(pool.submit(_encode_chunk, job, chunk))
            if len(in_flight) > _CHUNKS_PER_WORKER * workers:
                yield from in_flight.popleft().result()
        while in_flight:
            yield from in_flight.popleft().result()
    except BrokenProcessPool:
        raise DFlashError("a tokenising process died; if memory is short, lower --tokenise-workers") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _worker_pool(encoder: Encoder, workers: int) -> ProcessPoolExecutor:
    """Make a pool whose workers each build a copy of `encoder`. None starts before a chunk is submitted."""
    # A fork of this process would inherit its threads' locks. A fork server imports once for all workers.
    method = "forkserver" if "forkserver" in multiprocessing.get_all_start_methods() else "spawn"
    multiprocessing.set_forkserver_preload([__name__, "transformers.models.auto.tokenization_auto"])
    # The workers must see the same commit of the model, and the same date, as this process.
    settings = encoder.settings.model_copy(update={"revision": encoder.pretrained.revision})
    return ProcessPoolExecutor(
        workers,
        mp_context=multiprocessing.get_context(method),
        initializer=_start_worker,
        initargs=(settings, encoder.pretrained.today, encoder.max_length),
    )


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _chunks(rows: Iterator[InputRow]) -> Iterator[list[InputRow]]:
    chunk: list[InputRow] = []
    characters = 0
    for row in rows:
        chunk.append(row)
        if isinstance(row.content, str):
            characters += len(row.content)
        if len(chunk) == _CHUNK_ROWS or characters > _CHUNK_CHARACTERS:
            yield chunk
            chunk = []
            characters = 0
    if chunk:
        yield chunk


def _start_worker(settings: DataSettings, today: date, max_length: int) -> None:
    global _worker_arguments
    end_with_parent()
    _worker_arguments = (settings, today, max_length)


@cache
def _worker_encoder() -> Encoder:
    """Built for the first chunk, since the pool takes an error in its initializer for the worker's death."""
    settings, today, max_length = _worker_arguments
    pretrained = PretrainedTarget(settings)
    pretrained.today = today
    return Encoder(pretrained, settings, max_length)


def _encode_chunk(job: Job, rows: list[InputRow]) -> list[Encoded]:
    return [job(_worker_encoder(), row) for row in rows]
