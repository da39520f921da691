"""Renders a chat template in transformers' Jinja environment, under limits of CPU time and memory.

A template is untrusted code. Jinja's sandbox keeps it from the machine, but lets it loop for ever or fill the memory.
So the operating system watches each render: a timer interrupts it, and `RLIMIT_AS` makes a huge allocation fail.

This skips `apply_chat_template`, which rewrites the messages first, in ways that vary with the transformers version.
"""

import copy
import functools
import os
import resource
import signal
import threading
import time
from contextlib import suppress
from typing import Any

import jinja2
import psutil
from transformers.utils.chat_template_utils import _compile_jinja_template

from dflash_shared.errors import DFlashError

# The limits of one render. All grow with the record, so that no conversation is too long for an ordinary template.
CPU_SECONDS = 2.0
CPU_SECONDS_PER_MESSAGE = 0.1  # Gemma 4's template takes time quadratic in the messages
MEMORY_BYTES = 1 << 30
MEMORY_BYTES_PER_INPUT_CHARACTER = 64
OUTPUT_CHARACTERS = 1_000_000
OUTPUT_CHARACTERS_PER_INPUT_CHARACTER = 16

_LIST_METHODS = ("append", "pop")  # transformers refuses them, but templates written for llama.cpp use them

_process = functools.cache(psutil.Process)  # by pid, since a forked child is another


class TemplateLimitError(DFlashError):
    """A render exceeded a limit. This stops the command, since every further record could cost as much."""

    def __init__(self, excess: str) -> None:
        super().__init__(f"the chat template {excess}; correct it, or give another with --chat-template")


class _Timeout(BaseException):
    """Not an `Exception`, since Jinja swallows those while it folds constants."""


def render(text: str, variables: dict[str, Any]) -> str:
    """Render the template `text` with `variables`, which include the `messages`.

    Python runs signal handlers only on the main thread, so only that has a time limit. All commands render there.
    """
    messages = variables["messages"]
    seconds = CPU_SECONDS + CPU_SECONDS_PER_MESSAGE * len(messages)
    memory = MEMORY_BYTES + MEMORY_BYTES_PER_INPUT_CHARACTER * sum(len(str(each["content"])) for each in messages)
    if _mutates_lists(text):
        variables = copy.deepcopy(variables)  # the record's own lists are rendered again later
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    limit = _process(os.getpid()).memory_info().vms + memory
    deadline = time.thread_time() + seconds

    def check_deadline(*_: Any) -> None:
        if time.thread_time() > deadline:  # the timer also counts the time of other threads
            raise _Timeout

    try:
        try:
            if soft == resource.RLIM_INFINITY or limit < soft:
                with suppress(ValueError):  # some systems refuse this kind of limit
                    resource.setrlimit(resource.RLIMIT_AS, (limit, hard))
            if threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGVTALRM, check_deadline)
                signal.setitimer(signal.ITIMER_VIRTUAL, seconds, 0.05)
            rendered = _compile(text).render(variables)
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            resource.setrlimit(resource.RLIMIT_AS, (soft, hard))
    except _Timeout:
        raise TemplateLimitError(f"takes more than its limit of {seconds:.0f} s") from None
    except MemoryError:
        raise TemplateLimitError(f"builds more than its limit of {memory >> 20:,} MiB") from None

    if len(rendered) > OUTPUT_CHARACTERS:
        characters = OUTPUT_CHARACTERS + OUTPUT_CHARACTERS_PER_INPUT_CHARACTER * len(repr(variables))
        if len(rendered) > characters:
            raise TemplateLimitError(f"builds more than its limit of {characters:,} characters")
    return rendered


@functools.lru_cache(16)
def variables_used(text: str) -> frozenset[str]:
    """Return the name of every variable that the template `text` looks up anywhere."""
    tree = _compile(text).environment.parse(text)
    return frozenset(name.name for name in tree.find_all(jinja2.nodes.Name) if name.ctx == "load")


@functools.lru_cache(16)
def _mutates_lists(text: str) -> bool:
    return any(f".{method}(" in text for method in _LIST_METHODS)


@functools.lru_cache(16)
def _compile(text: str) -> jinja2.Template:
    environment = _compile_jinja_template("").environment
    if _mutates_lists(text):
        is_safe = environment.is_safe_attribute
        environment = environment.overlay()
        environment.is_safe_attribute = lambda obj, name, value: (
            (type(obj) is list and name in _LIST_METHODS) or is_safe(obj, name, value)
        )
    template = environment.from_string(text)
    template.globals = dict(template.globals)  # each render copies them, which is slow for Jinja's ChainMap
    return template
