"""Runs `generate` with either back end: checks the data and the earlier answers, then appends the missing ones.

The answer file is JSONL that grows by complete records, so what it holds says where to resume. Every record begins
with the sampling settings that made it, which a rerun must repeat.
"""

import json
import os
import time
from collections.abc import Callable, Iterator, Sequence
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
from dflash_extract.tokenise.counts import RecordCounts, counting_records
from dflash_shared.errors import DFlashError, accessing
from dflash_shared.settings import require_same
from dflash_shared.storage.local import LOCK, PARTIAL, restrict, sole_writer, sync
from dflash_shared.storage.s3_mirror import for_writing
from dflash_shared.storage.sealed import to_json
from dflash_shared.terminal import note, progress

_RECORD_START = b'{"sampling":'
_PUBLISH_SECONDS = 600.0  # between uploads, if --out is on S3


def generate(settings: GenerateSettings) -> int:
    """Bring `settings.out` up to date, and return the number of records in it."""
    with (
        data_files(settings) as files,
        _open_answer_file(settings, files) as out,
        counting_records(settings, files, settings.limit) as counts,
    ):
        earlier = out.first_sampling()
        backend = Local(settings, earlier) if settings.server is None else Server(settings, earlier)

        def prompts(counts: RecordCounts | None) -> Iterator[Prompt]:
            """The data is read twice, and only the first pass is counted."""
            return backend.prompts(islice(read_records(files, settings), settings.limit), counts)

        answered = out.read(backend)
        total = done = 0
        for prompt in prompts(counts):
            total += 1
            if prompt.index in answered:
                out.require_same_prompt(answered[prompt.index], prompt)
                done += 1
        # Answers may take hours, so report now. Only a server can still add to the unusable records.
        if isinstance(backend, Local) or counts.error():
            counts.report_and_raise()
        counts.report_unread()

        indices = list(answered)
        if done < total:
            waiting = (prompt for prompt in prompts(None) if prompt.index not in answered)
            with backend.running(), progress("generate", total, "prompts", done) as advance:
                for finished in backend.answers(waiting, counts, advance):
                    sampling = {"sampling": backend.provenance | backend.sampling}
                    out.append([sampling | {SOURCE_KEY: prompt.source} | record for prompt, record in finished])
                    indices += [prompt.index for prompt, _ in finished]
        out.sort(indices)
        if isinstance(backend, Server):
            counts.report_and_raise()
        return len(indices)


class _Answered(NamedTuple):
    line: int
    identity: str
    source: str | None  # an earlier release saved none


class _AnswerFile:
    """The records of `--out`, in a local file. `publish` uploads that if `--out` is on S3."""

    def __init__(self, path: Path, publish: Callable[[], None], inputs: list[Path], has_named_sources: bool) -> None:
        self._path = path
        self._inputs = inputs
        self._publish = publish
        self._has_named_sources = has_named_sources
        self._has_warned_of_names = False
        self._published_at = time.monotonic()
        self._offsets = [0]  # record i lies between the bytes _offsets[i] and _offsets[i + 1]

    def first_sampling(self) -> Json:
        """Return the settings that the first record holds, or an empty dict if there is none."""
        try:
            with self._path.open("rb") as file:
                return dict(json.loads(file.readline())["sampling"])
        except (OSError, ValueError, LookupError, TypeError):
            return {}

    def read(self, backend: Local | Server) -> dict[int, _Answered]:
        """Check the complete records against the back end, and return them by prompt index, in the file's order."""
        answered: dict[int, _Answered] = {}
        if not self._path.exists():
            return answered
        foreign = DFlashError(f"{self._path} holds records that this `generate` did not write; choose another --out")
        with self._path.open("rb") as file:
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
                    problem = f"{self._path} holds answers from other weights than --model has now"
                    raise DFlashError(f"{problem}; choose another --out")
                require_same(saved, backend.sampling, self._path, "--out")
                answered[index] = _Answered(len(self._offsets), identity, record.get(SOURCE_KEY))
                self._offsets.append(self._offsets[-1] + len(line))
        restrict(self._path, self._inputs)  # only now is the file known to be ours
        return answered

    def require_same_prompt(self, answered: _Answered, prompt: Prompt) -> None:
        """Refuse a record that was written for another prompt, or under another name that the user gave its source."""
        if answered.identity != prompt.identity:
            raise DFlashError(
                f"{self._path} line {answered.line} answers another prompt than {prompt.record.place}; "
                "repeat its --data and template, or choose another --out"
            )
        if answered.source in (None, prompt.source):
            return
        problem = f"{self._path} has answers under the source {answered.source}, which is now {prompt.source}"
        if self._has_named_sources:
            raise DFlashError(f"{problem}; name it as before, or choose another --out")
        if not self._has_warned_of_names:  # the file of prompts may merely have been renamed
            note(f"warning: {problem}; they keep that name, and `run --data NAME={self._path}` gives all one")
        self._has_warned_of_names = True

    def append(self, records: Sequence[Json]) -> None:
        """Add the records, and return once they are on the disk."""
        if not records:
            return
        if not self._path.exists():
            restrict(self._path, self._inputs)
        with accessing("write", self._path), self._path.open("ab") as file:
            file.truncate(self._offsets[-1])  # drops an incomplete record
            for record in records:
                length = file.write(to_json(record, separators=(",", ":"), default=str).encode() + b"\n")
                self._offsets.append(self._offsets[-1] + length)
            file.flush()
            os.fsync(file.fileno())
        if time.monotonic() - self._published_at > _PUBLISH_SECONDS:
            self._publish()
            self._published_at = time.monotonic()

    def sort(self, keys: list[int]) -> None:
        """Put the records in the order of `keys`, which has one for each. Nothing may be appended afterwards."""
        if keys == sorted(keys):
            return
        # A sorted copy replaces the file in one step, so a crash loses no answer.
        partial = self._path.with_name(self._path.name + PARTIAL)
        try:
            restrict(partial, [self._path])
            with accessing("write", partial), self._path.open("rb") as source, partial.open("wb") as copy:
                for position in sorted(range(len(keys)), key=keys.__getitem__):
                    source.seek(self._offsets[position])
                    copy.write(source.readline())
            sync(partial)
            partial.replace(self._path)
        finally:
            partial.unlink(missing_ok=True)


@contextmanager
def _open_answer_file(settings: GenerateSettings, inputs: Sequence[DataFile]) -> Iterator[_AnswerFile]:
    """Open `--out` for this process alone, and publish what it holds however the block ends."""
    with for_writing(settings.out) as (path, publish):
        if path.is_dir():
            raise DFlashError(f"--out {path} is a folder; give the path of a JSONL file")
        for file in inputs:
            is_same_file = path.exists() and isinstance(file.place, Path) and path.samefile(file.place)
            if is_same_file or file.name == settings.out:  # on S3 only the names tell
                raise DFlashError(f"--out {path} is also part of --data; write the answers somewhere else")
        is_named = bool(settings.source_column) or any(file.entry and file.entry.is_named for file in inputs)
        with sole_writer(path, path.with_name(f".{path.name}{LOCK}")):
            try:
                yield _AnswerFile(path, publish, local_paths(inputs), is_named)
            finally:
                publish()
