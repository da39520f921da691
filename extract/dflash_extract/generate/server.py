"""The back end that has a served target answer many conversations at a time.

Records are written as they finish, so that one long answer holds up no other. Each has its `origin` in the data.
"""

import os
import re
import resource
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from queue import SimpleQueue

import numpy as np
import xxhash

from dflash_extract.checkpoint.pretrained import PretrainedTarget
from dflash_extract.conversations.columns import parse_record, source_of
from dflash_extract.conversations.types import Conversation, images_of
from dflash_extract.generate.client import Client, Connection
from dflash_extract.generate.conversation import (
    Dialogue,
    Json,
    Prompt,
    before_last_answer,
    prompt_hash,
    template_fields,
)
from dflash_extract.images.files import bytes_of, decode, read_image
from dflash_extract.inputs.records import Record, Unusable
from dflash_extract.masks.adapt import with_call_ids
from dflash_extract.masks.special_tokens import TurnEnds
from dflash_extract.settings import GenerateSettings
from dflash_extract.tokenise.counts import RecordCounts
from dflash_extract.tokenise.encoder import Encoder
from dflash_shared.errors import DFlashError
from dflash_shared.terminal import note

_SPARE_FILES = 64  # for the data, the answers and the libraries
_DRAFTS = "vllm:spec_decode_num_drafts_total"
_COUNTERS = (_DRAFTS, "vllm:spec_decode_num_accepted_tokens_total", "vllm:generation_tokens_total")


class Server:
    """A prompt's `index` counts all records of the data, so a rerun can fill in those that were refused."""

    def __init__(self, settings: GenerateSettings, earlier_sampling: Json) -> None:
        self._settings = settings
        self._served_before = earlier_sampling.get("served_as")
        self.sampling = {"model": settings.model} | settings.sampling()  # what a rerun must repeat

    @property
    def provenance(self) -> Json:
        refused = {"refused_fields": self._client.refused_extras} if self._client.refused_extras else {}
        return self.sampling | {"served_as": self._client.model} | refused

    @staticmethod
    def identify(record: Json, position: int) -> tuple[int, str]:
        return int(record["origin"]["index"]), record["origin"]["hash"]

    def prompts(self, records: Iterator[Record], counts: RecordCounts | None) -> Iterator[Prompt]:
        for index, record in enumerate(records):
            fault = None
            warnings: set[str] = set()
            try:
                fields, read = record.fields(), partial(read_image, self._settings, record.folder)
                example = parse_record(fields, self._settings, warnings.add, read)
                if not isinstance(example, Conversation):
                    fix = "give --server messages, or a prompt with --columns prompt=NAME"
                    raise Unusable("not a conversation", fix)
                conversation = replace(example, messages=with_call_ids(example.unanswered().messages))
                source = source_of(record, fields, self._settings, warnings.add)
                yield Prompt(index, prompt_hash(conversation), record, source, conversation)
            except Unusable as error:
                fault = error
            if counts:
                counts.add(record, fault, warnings)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Connect for the block, and afterwards print the acceptance length if the server has a drafter."""
        settings = self._settings
        # Each request holds a socket open. Raise this process's limit on open files to fit, as far as it may be raised.
        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        limit = min(settings.concurrency + _SPARE_FILES, hard_limit)
        if soft_limit < limit:
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard_limit))
        self._concurrency = max(1, limit - _SPARE_FILES)

        with closing(Connection(settings)) as connection:
            self._encoder, ends = self._read_target()
            self._client = client = Client(connection, settings, ends)
            if self._served_before not in (None, client.model):
                problem = f"{settings.out} holds answers of {self._served_before}"
                raise DFlashError(f"{problem}, and the server has {client.model}; serve that")
            connection.generated_tokens = 0  # the client's greetings come before the first reading of the counters
            before, began = connection.counters(_COUNTERS), time.monotonic()
            yield
            if _DRAFTS in before:
                _report_acceptance(connection, before, time.monotonic() - began)

    def _read_target(self) -> tuple[Encoder | None, TurnEnds | None]:
        """Read the target's config, tokenizer and template, unless `--model` is only the server's name for it."""
        model = self._settings.model
        why = f"--model {model} has no tokenizer that can be read here"
        if os.path.isdir(os.path.expanduser(model)) or re.fullmatch(r"[\w.-]+/[\w.-]+", model):  # a Hub id
            try:
                encoder = Encoder(PretrainedTarget(self._settings), self._settings, max_length=0)
                if encoder.pretrained.optional_tokenizer:
                    return encoder, encoder.turn_ends
            except DFlashError as error:  # this machine may reach the server alone
                why = str(error)
        note(f"answers end only where the server ends them, since {why}")
        return None, None

    def answers(
        self, prompts: Iterator[Prompt], counts: RecordCounts, advance: Callable[[int], None]
    ) -> Iterator[list[tuple[Prompt, Json]]]:
        """Keep `--concurrency` conversations under way, until all are done or too many have been refused."""
        results: SimpleQueue[tuple[Prompt, Json | Exception]] = SimpleQueue()

        def work(prompt: Prompt) -> None:
            try:
                results.put((prompt, self._answer(prompt)))
            except Exception as error:
                results.put((prompt, error))

        under_way = 0
        while not counts.error():
            for prompt in islice(prompts, self._concurrency - under_way):
                # A pool's threads would keep the process alive after Ctrl-C, until their requests time out.
                threading.Thread(target=work, args=[prompt], daemon=True).start()
                under_way += 1
            if not under_way:
                return
            finished = [results.get() for _ in range(max(1, results.qsize()))]
            under_way -= len(finished)
            # The good records go out first, so that another's error does not lose them.
            yield (good := [(prompt, result) for prompt, result in finished if isinstance(result, dict)])
            advance(len(good))
            for prompt, result in finished:
                if isinstance(result, Unusable):
                    counts.reject(prompt.record, result)
                elif isinstance(result, Exception):
                    raise result

    def _answer(self, prompt: Prompt) -> Json:
        conversation = prompt.conversation
        assert conversation
        messages = before_last_answer(conversation)
        if self._encoder and self._encoder.placeholders:
            text = " ".join(message.text for message in messages)
            self._encoder.require_no_placeholder(np.array(self._encoder.pretrained.tokenizer.encode(text)))
        fields = template_fields(conversation)
        for url in images_of(messages):
            decode(bytes_of(url))  # a server would not say what is wrong with it, or would try its best
            if self._settings.processor_kwargs:
                fields["mm_processor_kwargs"] = self._settings.processor_kwargs
        dialogue = Dialogue(conversation, self._settings)
        for turn in dialogue.turns():
            # Each turn has a seed of its own, whatever the order of the requests. It fits a signed 32-bit integer.
            seed = xxhash.xxh32_intdigest(f"{self._settings.seed} {prompt.index} {turn}".encode()) >> 1
            dialogue.add(self._client.answer(dialogue.history, fields, seed))
        return dialogue.record({"index": prompt.index, "hash": prompt.identity})


def _report_acceptance(connection: Connection, before: Counter[str], seconds: float) -> None:
    """Print the acceptance length and the throughput since `before`, from a vLLM server's Prometheus counters."""
    after = connection.counters(_COUNTERS)
    drafts, accepted, generated = (after[name] - before[name] for name in _COUNTERS)
    others = generated - connection.generated_tokens
    if not drafts or min(drafts, accepted, others) < 0:
        cause = "the server drafted nothing, or its metrics miss some of this job's tokens"
        note(f"live acceptance is not known: {cause}, as they do after a restart or behind a load balancer")
        return
    length = 1 + accepted / drafts  # the target adds a token of its own to each draft
    note(f"live acceptance length {length:.3f} over {drafts:,} drafts, at {generated / seconds:,.1f} tokens a second")
    if others:
        note(f"warning: these figures count other traffic: {others:,} of {generated:,} tokens were not this job's")
