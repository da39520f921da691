"""Notes and progress, on standard error so that standard output holds only results."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

_LOG_INTERVAL = 30.0  # seconds between lines when there is no terminal to redraw
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_console = Console(stderr=True)


def printable(text: str) -> str:
    """Users' text must not reach a terminal as its control codes."""
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def note(text: str) -> None:
    _console.print(printable(text), markup=False, highlight=False, emoji=False, soft_wrap=True)


@contextmanager
def progress(
    title: str, total: int | None, unit: str, done: int = 0, *, quiet: bool = False
) -> Iterator[Callable[..., None]]:
    """Yield `advance(amount, remark="")`. Shows a bar on a terminal and occasional lines in a log.

    A `quiet` one leaves no trace if it ends soon.
    """
    began = logged = time.monotonic()
    count = done
    columns = (TextColumn(title), BarColumn(16), TaskProgressColumn(), TextColumn("{task.description}", markup=False))
    bar = Progress(*columns, console=_console, disable=not _console.is_terminal, redirect_stdout=False, transient=quiet)
    task = bar.add_task("", total=total, completed=done)

    def advance(amount: int, remark: str = "") -> None:
        nonlocal count, logged
        count += amount
        now = time.monotonic()
        rate = (count - done) / max(now - began, 1e-9)
        parts = [f"{count:,}/{total:,}" if total else f"{count:,}", f"{rate:,.{0 if rate >= 100 else 2}f} {unit}/s"]
        if total and rate:
            parts.append(f"{timedelta(seconds=round((total - count) / rate))} left")
        text = "  ".join([*parts, remark]).rstrip()
        bar.update(task, completed=count, description=text)
        if bar.disable and ((count == total and not quiet) or now - logged >= _LOG_INTERVAL):
            logged = now
            note(f"{title}: {text}")

    if bar.disable:
        yield advance
    else:
        with bar:
            yield advance
