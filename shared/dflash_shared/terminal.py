"""Prints notes and progress. Both go to standard error, so that standard output holds only results."""

import logging
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

_LOG_INTERVAL = 30.0  # seconds between lines when there is no terminal to redraw
# Control codes other than tab and newline, and lone surrogates, which UTF-8 cannot encode.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_console = Console(stderr=True)

# Importing torchao, as transformers does wherever it is installed, warns of extensions that neither stage uses.
for _name in ("torchao", "torch.utils._pytree"):
    logging.getLogger(_name).setLevel(logging.ERROR)


def printable(text: str) -> str:
    """Escape control codes, so that text from a user's data cannot drive the terminal."""
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """Lay out a table of text in columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) for row in rows]
    return "\n".join(line.rstrip() for line in lines)


def note(text: str) -> None:
    """Tell the user something, with no markup or highlighting applied."""
    _console.print(printable(text), markup=False, highlight=False, emoji=False, soft_wrap=True)


@contextmanager
def progress(
    title: str, total: int | None, unit: str, done: int = 0, *, quiet: bool = False
) -> Iterator[Callable[..., None]]:
    """Show progress, as a bar on a terminal and as occasional lines in a log. Yields `advance(amount, suffix="")`.

    `done` is the amount that an earlier run finished, which does not count towards the speed. With `quiet`, work that
    ends soon leaves no trace.
    """
    began = time.monotonic()
    last_logged = began
    count = done
    on_terminal = _console.is_terminal
    columns = (TextColumn(title), BarColumn(16), TaskProgressColumn(), TextColumn("{task.description}", markup=False))
    bar = Progress(*columns, console=_console, disable=not on_terminal, redirect_stdout=False, transient=quiet)
    task = bar.add_task("", total=total, completed=done)

    def advance(amount: int, suffix: str = "") -> None:
        nonlocal count, last_logged
        count += amount
        now = time.monotonic()
        speed = (count - done) / max(now - began, 1e-9)
        # Such as `1,200/5,000  340 tokens/s  0:00:11 left`.
        text = f"{count:,}/{total:,}" if total else f"{count:,}"
        decimals = 0 if speed >= 100 else 2
        text += f"  {speed:,.{decimals}f} {unit}/s"
        if total and speed:
            text += f"  {timedelta(seconds=round((total - count) / speed))} left"
        text = f"{text}  {suffix}".rstrip()
        bar.update(task, completed=count, description=text)
        is_closing_line = count == total and not quiet
        if not on_terminal and (is_closing_line or now - last_logged >= _LOG_INTERVAL):
            last_logged = now
            note(f"{title}: {text}")

    with bar if on_terminal else nullcontext():
        yield advance
