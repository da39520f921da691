"""`generate --server`: every assistant turn written anew by a served target, many conversations at a time."""

import json
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import xxhash

from dflash_extract.chat.adapt import results_after, with_call_ids
from dflash_extract.chat.messages import Message, read_messages
from dflash_extract.chat.shapes import Conversation, recognise
from dflash_extract.chat.tally import Tally, tallying
from dflash_extract.generate.answer_file import AnswerFile, answer_file
from dflash_extract.generate.server import Server, wire_message
from dflash_extract.inputs.files import read_rows
from dflash_extract.inputs.rows import InputRow, Unusable
from dflash_extract.inputs.sources import DataFile, data_files
from dflash_extract.settings import GenerateSettings
from dflash_shared.errors import DFlashError
from dflash_shared.terminal import progress


@dataclass(frozen=True)
class Prompt:
    index: int  # among all rows of the data
    row: InputRow
    conversation: Conversation

    @property
    def origin(self) -> dict[str, Any]:
        shape = [list(map(wire_message, self.conversation.messages)), self.conversation.tools, self.conversation.options]
        return {"index": self.index, "hash": xxhash.xxh3_64_hexdigest(json.dumps(shape, default=str).encode())}


def regenerate(settings: GenerateSettings) -> int:
    """Bring `settings.out` up to date, and return the number of conversations in it."""
    with data_files(settings) as files, answer_file(settings.out, files) as out, tallying(settings) as tally:
        sampling = {"model": settings.model} | settings.sampling()
        done = _answered(out, sampling)
        total = left = 0
        for prompt in _prompts(files, settings, tally):
            if prompt.index in done and done[prompt.index] != prompt.origin["hash"]:
                raise DFlashError(
                    f"{out.path} answers another prompt than {prompt.row.place}; "
                    "repeat its --data or choose another --out"
                )
            total, left = total + 1, left + (prompt.index not in done)
        if tally.verdict():
            tally.conclude()
        order = list(done)
        if left:
            server = Server(settings)
            before = out.first_sampling().get("served_as", server.model)
            if before != server.model:
                raise DFlashError(
                    f"{out.path} holds answers of {before}, and the server has {server.model}; serve that"
                )
            todo = (each for each in _prompts(files, settings, None) if each.index not in done)
            with progress("generate", total, "prompts", total - left) as advance:
                for rows in _conversations(todo, server, settings, tally):
                    out.append(sampling | {"served_as": server.model}, rows)
                    order += [row["origin"]["index"] for row in rows]
                    advance(len(rows))
        out.sort(order)
        tally.conclude()
        return len(order)


def _answered(out: AnswerFile, sampling: dict[str, Any]) -> dict[int, str]:
    """In the file's order."""
    try:
        origins = [(int(row["origin"]["index"]), row["origin"]["hash"]) for row in out.rows(sampling)]
    except (ValueError, LookupError, TypeError):
        raise out.foreign from None
    if len(done := dict(origins)) < len(origins):
        raise out.foreign
    return done


def _prompts(files: Sequence[DataFile], settings: GenerateSettings, tally: Tally | None) -> Iterator[Prompt]:
    for index, row in enumerate(islice(read_rows(files, settings), settings.limit)):
        fault = None
        try:
            shape = recognise(row.fields(), settings)
            if not isinstance(shape, Conversation):
                raise Unusable("not a conversation", "give --server messages, or a prompt with --columns prompt=NAME")
            conversation = shape.unanswered()
        except Unusable as error:
            fault = error
        else:
            yield Prompt(index, row, replace(conversation, messages=with_call_ids(conversation.messages)))
        if tally:
            tally.add(row, fault)


def _conversations(
    prompts: Iterator[Prompt], server: Server, settings: GenerateSettings, tally: Tally
) -> Iterator[list[dict[str, Any]]]:
    """Rows as they are finished, so that one long answer holds up no other."""
    running: dict[Future[dict[str, Any]], Prompt] = {}
    try:
        while not tally.verdict():
            for prompt in islice(prompts, settings.concurrency - len(running)):
                running[_in_thread(partial(_converse, prompt, server, settings))] = prompt
            if not running:
                return
            finished = wait(running, return_when=FIRST_COMPLETED).done
            yield [each.result() for each in finished if not each.exception()]
            for each in finished:
                row, error = running.pop(each).row, each.exception()
                if isinstance(error, Unusable):
                    tally.reject(row, error)
                elif error:
                    raise error
    finally:
        server.stop()


def _in_thread(work: Callable[[], dict[str, Any]]) -> Future[dict[str, Any]]:
    """A pool's threads would keep the process alive, after an error, until their requests time out."""
    future: Future[dict[str, Any]] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def _converse(prompt: Prompt, server: Server, settings: GenerateSettings) -> dict[str, Any]:
    conversation = prompt.conversation
    given = [*conversation.messages, Message("assistant", "")]
    history: list[Message] = []
    written: list[dict[str, Any]] = []
    new_ids: dict[str | None, str | None] = {}
    for turn, message in enumerate(given):
        is_asked = (
            message.role == "assistant" and message.supervised and any(m.role in ("user", "tool") for m in history)
        )
        if is_asked and history[-1].role == "assistant" and not message.calls:
            continue  # a server would take the turn before for the start of this one
        if not is_asked or history[-1].role == "assistant":
            history.append(replace(message, call_id=new_ids.get(message.call_id, message.call_id)))
            written.append(wire_message(history[-1]) | ({"weight": 0} if message.role == "assistant" else {}))
            continue
        seed = xxhash.xxh32_intdigest(f"{settings.seed} {prompt.index} {turn}".encode()) >> 1
        reply = server.answer(history, conversation.tools, conversation.options, seed)
        (answer,) = read_messages([reply], settings)
        same_calls = [(c.name, c.arguments) for c in answer.calls] == [(c.name, c.arguments) for c in message.calls]
        if results_after(given, turn) and not same_calls:
            # The recorded results answer the recorded calls, so the conversation goes on from those.
            history.append(message)
            written.append(wire_message(message) | {"weight": 0, "regenerated": reply})
            new_ids = {}
        else:
            history.append(answer)
            written.append(reply)
            new_ids = {old.id: new.id for old, new in zip(message.calls, answer.calls, strict=False)}
    extras = {"tools": conversation.tools, "chat_template_kwargs": conversation.options}
    return {"origin": prompt.origin, "messages": written} | {name: each for name, each in extras.items() if each}
