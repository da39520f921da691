"""Runs `generate --server`: a served target answers many conversations at a time.

Rows are written as they finish, so that one long answer holds up no other, and are sorted at the end.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from dflash_extract.chat.adapt import Remark, with_call_ids
from dflash_extract.chat.shapes import Conversation, recognise
from dflash_extract.chat.tally import Tally, tallying
from dflash_extract.generate.answer_file import AnswerFile, answer_file
from dflash_extract.generate.connection import allowed_concurrency
from dflash_extract.generate.conversation import Prompt, answered_row
from dflash_extract.generate.server import Server
from dflash_extract.inputs.files import read_rows
from dflash_extract.inputs.naming import SAVED_NAME, source_of
from dflash_extract.inputs.rows import InputRow, Unusable
from dflash_extract.inputs.sources import DataFile, data_files
from dflash_extract.settings import GenerateSettings
from dflash_shared.errors import DFlashError
from dflash_shared.terminal import progress


def regenerate(settings: GenerateSettings) -> int:
    """Bring `settings.out` up to date, and return the number of conversations in it."""
    with (
        data_files(settings) as files,
        answer_file(settings.out, files, settings.source_column) as out,
        tallying(settings, files, settings.limit) as tally,
    ):
        sampling = {"model": settings.model} | settings.sampling()
        answered = _answered_prompts(out, sampling)
        total, remaining = _check_prompts(_prompts(files, settings, tally), answered, out)
        if tally.verdict():  # too many rows are unusable: say so before the server does any work
            tally.conclude()
        tally.report_unread()  # now, since the answers may take hours

        indices_in_file = list(answered)
        if remaining:
            settings = settings.model_copy(update={"concurrency": allowed_concurrency(settings.concurrency)})
            server = Server(settings)
            _require_same_served_model(out, server)
            unanswered = (prompt for prompt in _prompts(files, settings, None) if prompt.index not in answered)
            with progress("generate", total, "prompts", total - remaining) as advance:
                for rows in _rows_as_they_finish(unanswered, server, settings, tally):
                    out.append(sampling | _served_with(server), rows)
                    indices_in_file += [row["origin"]["index"] for row in rows]
                    advance(len(rows))
            server.speculation.report()
        out.sort(indices_in_file)
        tally.conclude()
        return len(indices_in_file)


class _Answered(NamedTuple):
    hash: str  # of the prompt
    source: str | None


def _answered_prompts(out: AnswerFile, sampling: dict[str, Any]) -> dict[int, _Answered]:
    """Return each prompt that `out` answers, by its index, in the file's order."""
    answered: dict[int, _Answered] = {}
    try:
        for row in out.rows(sampling):
            index = int(row["origin"]["index"])
            if index in answered:
                raise out.foreign_rows_error()
            answered[index] = _Answered(row["origin"]["hash"], row.get(SAVED_NAME))
    except (ValueError, LookupError, TypeError):
        raise out.foreign_rows_error() from None
    return answered


def _check_prompts(prompts: Iterator[Prompt], answered: dict[int, _Answered], out: AnswerFile) -> tuple[int, int]:
    """Check that the answers so far belong to these prompts. Return how many prompts there are, and how many remain."""
    total = 0
    remaining = 0
    for prompt in prompts:
        total += 1
        if prompt.index not in answered:
            remaining += 1
        elif answered[prompt.index].hash != prompt.origin["hash"]:
            raise DFlashError(
                f"{out.path} answers another prompt than {prompt.row.place}; repeat its --data or choose another --out"
            )
        else:
            out.check_source(answered[prompt.index].source, prompt.source)
    return total, remaining


def _served_with(server: Server) -> dict[str, Any]:
    """Return what a row records of the server, beside the settings."""
    if server.refused_extras:
        return {"served_as": server.model, "refused_fields": server.refused_extras}
    return {"served_as": server.model}


def _require_same_served_model(out: AnswerFile, server: Server) -> None:
    before = out.first_sampling().get("served_as", server.model)
    if before != server.model:
        raise DFlashError(f"{out.path} holds answers of {before}, and the server has {server.model}; serve that")


def _prompts(files: Sequence[DataFile], settings: GenerateSettings, tally: Tally | None) -> Iterator[Prompt]:
    """Yield the usable rows as prompts. The data is read twice, and only the first pass gives a `tally`."""
    for index, row in enumerate(islice(read_rows(files, settings), settings.limit)):
        fault = None
        remarks: set[str] = set()
        try:
            conversation = _unanswered_conversation(row, settings, remarks.add)
        except Unusable as error:
            fault = error
        else:
            source = source_of(row, row.fields(), settings, remarks.add)
            yield Prompt(index, row, replace(conversation, messages=with_call_ids(conversation.messages)), source)
        if tally:
            tally.add(row, fault, remarks)


def _unanswered_conversation(row: InputRow, settings: GenerateSettings, remark: Remark) -> Conversation:
    shape = recognise(row.fields(), settings, remark)
    if not isinstance(shape, Conversation):
        raise Unusable("not a conversation", "give --server messages, or a prompt with --columns prompt=NAME")
    return shape.unanswered()


def _rows_as_they_finish(
    prompts: Iterator[Prompt], server: Server, settings: GenerateSettings, tally: Tally
) -> Iterator[list[dict[str, Any]]]:
    """Keep `--concurrency` conversations under way, until all are done or too many have been refused."""
    running: dict[Future[dict[str, Any]], Prompt] = {}
    try:
        while not tally.verdict():
            for prompt in islice(prompts, settings.concurrency - len(running)):
                future = _in_daemon_thread(partial(answered_row, prompt, server, settings))
                running[future] = prompt
            if not running:
                return
            finished = wait(running, return_when=FIRST_COMPLETED).done
            # The good rows go out first, so that another's error does not lose them.
            yield [future.result() for future in finished if not future.exception()]
            for future in finished:
                prompt = running.pop(future)
                error = future.exception()
                if isinstance(error, Unusable):
                    tally.reject(prompt.row, error)
                elif error:
                    raise error
    finally:
        server.stop()


def _in_daemon_thread(work: Callable[[], dict[str, Any]]) -> Future[dict[str, Any]]:
    """A pool's threads would keep the process alive, after an error or Ctrl-C, until their requests time out."""
    future: Future[dict[str, Any]] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
