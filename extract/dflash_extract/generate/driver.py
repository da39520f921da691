"""Runs `generate` with either back end: checks the data and the earlier answers, then appends the missing ones.

The answer file is JSONL that grows by complete records, so what it holds says where to resume. Every record begins
with the sampling settings that made it, which a rerun must repeat.
"""

import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from dflash_extract.conversations.columns import SOURCE_KEY
from dflash_extract.generate.conversation import Json, Prompt
from dflash_extract.generate.local import Local
from dflash_extract.generate.server import Server
from dflash_extract.inputs.files import read_records
from dflash_extract.inputs.sources import DataFile, data_files, local_paths
from dflash_extract.settings import GenerateSettings
from dflash_extract.tokenise.counts import counting_records
from dflash_shared.errors import DFlashError, accessing
from dflash_shared.settings import require_same
from dflash_shared.storage.lease import LOCK, sole_writer
from dflash_shared.storage.location import PARTIAL, sync
from dflash_shared.storage.permissions import restrict
from dflash_shared.storage.s3_mirror import for_writing
from dflash_shared.storage.sealed import to_json
from dflash_shared.terminal import progress

_RECORD_START = b'{"sampling":'
_PUBLISH_SECONDS = 600.0  # between uploads, if --out is on S3


def generate(settings: GenerateSettings) -> int:
    """Bring `settings.out` up to date, and return the number of records in it."""
    with (
        data_files(settings) as files,
        _open_answer_file(settings, files) as (path, publish),
        counting_records(settings, files, settings.limit) as counts,
    ):
        try:
            with path.open("rb") as file:
                earlier = dict(json.loads(file.readline())["sampling"])
        except (OSError, ValueError, LookupError, TypeError):
            earlier = {}
        backend = Local(settings, earlier) if settings.server is None else Server(settings, earlier)
        answered, end = _read_answers(path, backend) if path.exists() else ({}, 0)
        if path.exists():  # only now is the file known to be ours
            restrict(path, local_paths(files))

        # The first pass over the data counts it, and checks that the earlier answers belong to it.
        total = done = 0
        is_named = bool(settings.source_column) or any(file.entry and file.entry.is_named for file in files)
        for prompt in backend.prompts(islice(read_records(files, settings), settings.limit), counts):
            total += 1
            if not (saved := answered.get(prompt.index)):
                continue
            done += 1
            if saved.identity != prompt.identity:
                problem = f"{path} line {saved.line} answers another prompt than {prompt.record.place}"
                raise DFlashError(f"{problem}; repeat its --data and template, or choose another --out")
            # With no name given, the file of prompts may merely have been renamed.
            if is_named and saved.source not in (None, prompt.source):
                problem = f"{path} has answers under the source {saved.source}, which is now {prompt.source}"
                raise DFlashError(f"{problem}; name it as before, or choose another --out")
        counts.report_and_raise()  # now, since the answers may take hours
        reported = counts.unusable

        offsets = {index: saved.offset for index, saved in answered.items()}  # by prompt, in the file's order
        if done < total:
            prompts = backend.prompts(islice(read_records(files, settings), settings.limit), None)
            waiting = (prompt for prompt in prompts if prompt.index not in answered)
            published_at = time.monotonic()
            with backend.running(), progress("generate", total, "prompts", done) as advance:
                for finished in filter(None, backend.answers(waiting, counts, advance)):
                    if not path.exists():
                        restrict(path, local_paths(files))
                    end = _append(path, end, finished, backend.provenance | backend.sampling, offsets)
                    if time.monotonic() - published_at > _PUBLISH_SECONDS:
                        publish()
                        published_at = time.monotonic()
        _sort(path, offsets)
        if counts.unusable > reported:  # a server has refused some
            counts.report_and_raise()
        return len(offsets)


@contextmanager
def _open_answer_file(settings: GenerateSettings, inputs: list[DataFile]) -> Iterator[tuple[Path, Callable[[], None]]]:
    """Lock `--out`, and give its local path and the function that uploads it. That runs however the block ends."""
    with for_writing(settings.out) as (path, publish):
        if path.is_dir():
            raise DFlashError(f"--out {path} is a folder; give the path of a JSONL file")
        for file in inputs:
            is_same_file = path.exists() and isinstance(file.place, Path) and path.samefile(file.place)
            if is_same_file or file.name == settings.out:  # on S3 only the names tell
                raise DFlashError(f"--out {path} is also part of --data; write the answers somewhere else")
        with sole_writer(path, path.with_name(f".{path.name}{LOCK}")):
            try:
                yield path, publish
            finally:
                publish()


class _Answered(NamedTuple):
    line: int
    offset: int
    identity: str
    source: str | None  # an earlier release saved none


def _read_answers(path: Path, backend: Local | Server) -> tuple[dict[int, _Answered], int]:
    """Check the complete records against the back end. Return them by prompt index, and the offset where they end."""
    answered: dict[int, _Answered] = {}
    end = 0
    foreign = DFlashError(f"{path} holds records that this `generate` did not write; choose another --out")
    with path.open("rb") as file:
        for line in file:
            if not line.endswith(b"\n") and _RECORD_START.startswith(line[: len(_RECORD_START)]):
                break  # a process died while writing it
            try:
                record = json.loads(line)
                saved = dict(record["sampling"])
                index, identity = backend.identify(record, len(answered))
            except (ValueError, LookupError, TypeError, AttributeError):
                raise foreign from None
            # Only answers made in this process name the weights, so this keeps them apart from a server's.
            if index in answered or ("weights" in saved) != ("weights" in backend.sampling):
                raise foreign
            if saved.get("weights") != backend.sampling.get("weights"):
                raise DFlashError(f"{path} holds answers from other weights than --model has now; choose another --out")
            require_same(saved, backend.sampling, path, "--out")
            answered[index] = _Answered(len(answered) + 1, end, identity, record.get(SOURCE_KEY))
            end += len(line)
    return answered, end


def _append(path: Path, end: int, finished: list[tuple[Prompt, Json]], sampling: Json, offsets: dict[int, int]) -> int:
    """Write the records from `end` on, and add their `offsets`. Return the new end once they are on the disk."""
    with accessing("write", path), path.open("ab") as file:
        file.truncate(end)  # drops an incomplete record
        for prompt, answer in finished:
            record = {"sampling": sampling, SOURCE_KEY: prompt.source} | answer
            offsets[prompt.index] = end
            end += file.write(to_json(record, separators=(",", ":"), default=str).encode() + b"\n")
        file.flush()
        os.fsync(file.fileno())
    return end


def _sort(path: Path, offsets: dict[int, int]) -> None:
    """Put the records in the order of their prompts. A sorted copy replaces the file, so a crash loses no answer."""
    if list(offsets) == sorted(offsets):
        return
    partial = path.with_name(path.name + PARTIAL)
    try:
        restrict(partial, [path])
        with accessing("write", partial), path.open("rb") as source, partial.open("wb") as copy:
            for index in sorted(offsets):
                source.seek(offsets[index])
                copy.write(source.readline())
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
