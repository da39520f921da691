"""The back end that has a served target answer many conversations at a time.

Rows are given as they finish, so that one long answer holds up no other. Each has its `origin` in the data.
"""

import os
import re
import resource
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import islice
from queue import SimpleQueue

import numpy as np
import xxhash

from dflash_extract.chat.adapt import with_call_ids
from dflash_extract.chat.encoder import Encoder
from dflash_extract.chat.shapes import Conversation, recognise
from dflash_extract.chat.tally import Tally
from dflash_extract.generate.answer_file import AnswerFile
from dflash_extract.generate.client import Client
from dflash_extract.generate.connection import Connection
from dflash_extract.generate.conversation import Dialogue, Prompt, Row, prompt_hash, template_fields
from dflash_extract.generate.speculation import reporting_speculation
from dflash_extract.inputs.naming import source_of
from dflash_extract.inputs.rows import InputRow, Unusable
from dflash_extract.settings import GenerateSettings
from dflash_extract.target.pretrained import PretrainedTarget
from dflash_shared.errors import DFlashError
from dflash_shared.terminal import note

_HUB_ID = re.compile(r"[\w.-]+/[\w.-]+")
_SPARE_FILES = 64  # for the data, the answers and the libraries


class Server:
    """A prompt's `index` counts all rows of the data, so a rerun can fill in those that were refused."""

    def __init__(self, settings: GenerateSettings, out: AnswerFile) -> None:
        self._settings = settings
        self._out = out
        self.sampling = {"model": settings.model} | settings.sampling()  # what a rerun must repeat

    @property
    def provenance(self) -> Row:
        refused = {"refused_fields": self._client.refused_extras} if self._client.refused_extras else {}
        return self.sampling | {"served_as": self._client.model} | refused

    @staticmethod
    def identify(row: Row, position: int) -> tuple[int, str]:
        return int(row["origin"]["index"]), row["origin"]["hash"]

    def prompts(self, rows: Iterator[InputRow], tally: Tally | None) -> Iterator[Prompt]:
        """Yield the usable rows. The data is read twice, and only the first pass gives a `tally`."""
        for index, row in enumerate(rows):
            fault = None
            remarks: set[str] = set()
            try:
                fields = row.fields()
                shape = recognise(fields, self._settings, remarks.add)
                if not isinstance(shape, Conversation):
                    cure = "give --server messages, or a prompt with --columns prompt=NAME"
                    raise Unusable("not a conversation", cure)
                conversation = replace(shape, messages=with_call_ids(shape.unanswered().messages))
                source = source_of(row, fields, self._settings, remarks.add)
                yield Prompt(index, prompt_hash(conversation), row, source, conversation)
            except Unusable as error:
                fault = error
            if tally:
                tally.add(row, fault, remarks)

    @contextmanager
    def running(self) -> Iterator[None]:
        self._concurrency = _allowed_concurrency(self._settings.concurrency)
        with closing(Connection(self._settings)) as connection:
            self._client = client = Client(connection, self._settings)
            before = self._out.first_sampling().get("served_as", client.model)
            if before != client.model:
                problem = f"{self._out.path} holds answers of {before}, and the server has {client.model}"
                raise DFlashError(f"{problem}; serve that")
            self._encoder = self._read_target()
            with reporting_speculation(connection):
                yield

    def answers(
        self, prompts: Iterator[Prompt], tally: Tally, advance: Callable[[int], None]
    ) -> Iterator[list[tuple[Prompt, Row]]]:
        """Keep `--concurrency` conversations under way, until all are done or too many have been refused."""
        results: SimpleQueue[tuple[Prompt, Row | Exception]] = SimpleQueue()

        def work(prompt: Prompt) -> None:
            try:
                results.put((prompt, self._row(prompt)))
            except Exception as error:
                results.put((prompt, error))

        under_way = 0
        while not tally.verdict():
            for prompt in islice(prompts, self._concurrency - under_way):
                # A pool's threads would keep the process alive after Ctrl-C, until their requests time out.
                threading.Thread(target=work, args=[prompt], daemon=True).start()
                under_way += 1
            if not under_way:
                return
            finished = [results.get() for _ in range(max(1, results.qsize()))]
            under_way -= len(finished)
            # The good rows go out first, so that another's error does not lose them.
            yield (good := [(prompt, result) for prompt, result in finished if isinstance(result, dict)])
            advance(len(good))
            for prompt, result in finished:
                if isinstance(result, Unusable):
                    tally.reject(prompt.row, result)
                elif isinstance(result, Exception):
                    raise result

    def _row(self, prompt: Prompt) -> Row:
        conversation = prompt.conversation
        assert conversation
        if self._encoder and self._encoder.placeholders:
            text = " ".join([*(message.content for message in conversation.messages), *conversation.follow_ups])
            self._encoder.require_no_placeholder(np.array(self._encoder.pretrained.tokenizer.encode(text)))
        dialogue = Dialogue(conversation, self._settings)
        for turn in dialogue.turns():
            # Each turn has a seed of its own, whatever the order of the requests. It fits a signed 32-bit integer.
            seed = xxhash.xxh32_intdigest(f"{self._settings.seed} {prompt.index} {turn}".encode()) >> 1
            dialogue.add(self._client.answer(dialogue.history, template_fields(conversation), seed))
        return dialogue.row({"index": prompt.index, "hash": prompt.identity})

    def _read_target(self) -> Encoder | None:
        """Read the target's config, tokenizer and template, unless `--model` is only the server's name for it."""
        model = self._settings.model
        why = f"--model {model} has no tokenizer that can be read here"
        if os.path.isdir(os.path.expanduser(model)) or _HUB_ID.fullmatch(model):
            try:
                encoder = Encoder(PretrainedTarget(self._settings), self._settings, max_length=0)
                if encoder.pretrained.optional_tokenizer:
                    self._client.stop_at(encoder.turn_ends)
                    return encoder
            except DFlashError as error:  # this machine may reach the server alone
                why = str(error)
        note(f"answers end only where the server ends them, since {why}")
        return None


def _allowed_concurrency(asked: int) -> int:
    """Each request holds a socket open. Raise this process's limit on open files to fit, as far as it may be raised."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = asked + _SPARE_FILES
    if hard_limit != resource.RLIM_INFINITY and hard_limit < limit:
        limit = hard_limit
        allowed = max(1, limit - _SPARE_FILES)
        note(f"--concurrency {asked} is lowered to {allowed}, since `ulimit -Hn` allows only {limit} open files")
        asked = allowed
    if soft_limit != resource.RLIM_INFINITY and soft_limit < limit:
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard_limit))
    return asked
