"""Runs `generate`, whichever back end answers: check the data and the earlier answers, then append the missing ones."""

from collections.abc import Iterator
from itertools import islice

from dflash_extract.chat.tally import tallying
from dflash_extract.generate.answer_file import answer_file
from dflash_extract.generate.local import Local
from dflash_extract.generate.server import Server
from dflash_extract.inputs.files import read_rows
from dflash_extract.inputs.naming import SAVED_NAME
from dflash_extract.inputs.rows import InputRow
from dflash_extract.inputs.sources import data_files
from dflash_extract.settings import GenerateSettings
from dflash_shared.terminal import progress


def generate(settings: GenerateSettings) -> int:
    """Bring `settings.out` up to date, and return the number of rows in it."""
    with (
        data_files(settings) as files,
        answer_file(settings, files) as out,
        tallying(settings, files, settings.limit) as tally,
    ):

        def rows() -> Iterator[InputRow]:
            return islice(read_rows(files, settings), settings.limit)

        backend = Local(settings, out) if settings.server is None else Server(settings, out)
        answered = out.read(backend)
        total = done = 0
        for prompt in backend.prompts(rows(), tally):
            total += 1
            if prompt.index in answered:
                out.require_answers(answered[prompt.index], prompt)
                done += 1
        # Answers may take hours, so report now. Only a server can still add to the unusable rows.
        if isinstance(backend, Local) or tally.verdict():
            tally.conclude()
        tally.report_unread()

        indices = list(answered)
        if done < total:
            waiting = (prompt for prompt in backend.prompts(rows(), None) if prompt.index not in answered)
            with backend.running(), progress("generate", total, "prompts", done) as advance:
                for finished in backend.answers(waiting, tally, advance):
                    head = {"sampling": backend.provenance | backend.sampling}
                    out.append([head | {SAVED_NAME: prompt.source} | row for prompt, row in finished])
                    indices += [prompt.index for prompt, _ in finished]
        out.sort(indices)
        if isinstance(backend, Server):
            tally.conclude()
        return len(indices)
