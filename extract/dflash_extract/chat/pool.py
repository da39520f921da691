"""Encoding rows on all cores, in order. Templates are Python, so threads would not do."""

import multiprocessing
import os
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from datetime import date
from itertools import islice
from typing import Literal

from dflash_extract.chat.encoder import Encoded, Encoder
from dflash_extract.chat.tally import Tally
from dflash_extract.inputs.files import read_rows
from dflash_extract.inputs.rows import InputRow
from dflash_extract.inputs.sources import DataFile
from dflash_extract.settings import DataSettings
from dflash_extract.target.pretrained import PretrainedTarget
from dflash_shared.errors import DFlashError
from dflash_shared.processes import end_with_parent
from dflash_shared.terminal import progress

Job = Literal["documents", "prompt"]  # a method of Encoder

_ALONE_SECONDS = 5.0  # about what starting the workers takes, so small data goes without
_CHUNK_ROWS, _CHUNK_CHARACTERS = 128, 1 << 20
_encoder: Encoder  # a worker's


def tallied_rows(
    files: Sequence[DataFile],
    job: Job,
    pretrained: PretrainedTarget,
    settings: DataSettings,
    max_length: int,
    tally: Tally,
    limit: int | None = None,
) -> Iterator[Encoded]:
    with progress("tokenise", None, "rows") as advance:
        for encoded in encode_rows(islice(read_rows(files, settings), limit), job, pretrained, settings, max_length):
            tally.add(encoded.row, encoded.fault, encoded.remarks)
            if tally.is_hopeless:
                return
            advance(1)
            yield encoded


def encode_rows(
    rows: Iterable[InputRow], job: Job, pretrained: PretrainedTarget, settings: DataSettings, max_length: int
) -> Iterator[Encoded]:
    workers, remaining = settings.tokenise_workers or _cores(), iter(rows)
    if workers == 1 or not settings.tokenise_workers:
        encode, spent = getattr(Encoder(pretrained, settings, max_length), job), 0.0
        for number, row in enumerate(remaining):
            began = time.monotonic()
            encoded = encode(row)
            spent += time.monotonic() - began if number else 0  # the first row loads the tokenizer
            yield encoded
            if workers > 1 and spent > _ALONE_SECONDS:
                break
    # A fork of this process would inherit its threads' locks. A fork server imports once for all workers.
    method = "forkserver" if "forkserver" in multiprocessing.get_all_start_methods() else "spawn"
    multiprocessing.set_forkserver_preload([__name__, "transformers.models.auto.tokenization_auto"])
    start = settings.model_copy(update={"revision": pretrained.revision}), pretrained.today, max_length
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context(method), _start, start)
    queue: deque[Future[list[Encoded]]] = deque()
    try:
        for chunk in _chunks(remaining):
            queue.append(pool.submit(_work, job, chunk))
            if len(queue) > 2 * workers:
                yield from queue.popleft().result()
        while queue:
            yield from queue.popleft().result()
    except BrokenProcessPool:
        raise DFlashError("a tokenising process died; if memory is short, lower --tokenise-workers") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _chunks(rows: Iterator[InputRow]) -> Iterator[list[InputRow]]:
    chunk: list[InputRow] = []
    size = 0
    for row in rows:
        chunk.append(row)
        size += len(row.content) if isinstance(row.content, str) else 0
        if len(chunk) == _CHUNK_ROWS or size > _CHUNK_CHARACTERS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _start(settings: DataSettings, today: date, max_length: int) -> None:
    global _encoder
    end_with_parent()
    pretrained = PretrainedTarget(settings)
    pretrained.today = today
    _encoder = Encoder(pretrained, settings, max_length)


def _work(job: Job, rows: list[InputRow]) -> list[Encoded]:
    return list(map(getattr(_encoder, job), rows))
