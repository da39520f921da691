"""Runs a Jinja template as transformers does, but within limits of time and size.

Jinja's own sandbox keeps a template from the machine, and yet lets it loop for ever or fill the memory. The checks
here sit wherever a template can repeat or keep something: loops, calls, `set`, `*`, `**` and the output.
"""

import copy
import functools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.sandbox import MAX_RANGE, ImmutableSandboxedEnvironment, safe_range
from transformers.utils.chat_template_utils import _compile_jinja_template

from dflash_shared.errors import DFlashError

# The limits of one render. Both grow with the row, so that no conversation is too long for an ordinary template.
SECONDS = 2.0  # of CPU time
SECONDS_PER_MESSAGE = 0.1  # Gemma 4's template takes time quadratic in the messages
CHARACTERS = 1_000_000
CHARACTERS_PER_GIVEN_CHARACTER = 16

_GROWING_FILTERS = ("batch", "center", "indent", "join", "replace", "slice", "tojson")
_LIST_CHANGES = ("append", "pop")  # transformers refuses them, but templates written for llama.cpp use them
_SIZED = (str, list, tuple)


class Overrun(DFlashError):
    """A template went beyond a limit."""

    def __init__(self, excess: str) -> None:
        super().__init__(f"the chat template {excess}; correct it, or give another with --chat-template")
        self.excess = excess  # as in "takes more than its limit of 2 s"


def render(text: str, variables: dict[str, Any]) -> str:
    """Render the template `text` with `variables`, which include the `messages`."""
    sandbox, template = _compiled(text)
    if sandbox.changes_lists:
        variables = copy.deepcopy(variables)  # the row's own lists are rendered again later
    sandbox.budget = _Budget(variables)
    try:
        return template.render(variables)
    except MemoryError:
        raise Overrun("builds more than the memory holds") from None
    except RecursionError:
        raise Overrun("calls itself without end") from None


@functools.lru_cache(16)
def variables_used(text: str) -> frozenset[str]:
    """Return the name of every variable that the template `text` looks up anywhere."""
    sandbox, _ = _compiled(text)
    return frozenset(name.name for name in sandbox.parse(text).find_all(nodes.Name) if name.ctx == "load")


class _Budget:
    """The time and the size that one render may take."""

    def __init__(self, variables: dict[str, Any]) -> None:
        self._variables = variables
        self._seconds = SECONDS + SECONDS_PER_MESSAGE * len(variables["messages"])
        self._wall_deadline = time.monotonic() + self._seconds
        self._cpu_deadline = time.thread_time() + self._seconds

    def check_time(self) -> None:
        # The wall clock is far cheaper to read, and the CPU's clock is never ahead of it.
        if time.monotonic() > self._wall_deadline and time.thread_time() > self._cpu_deadline:
            raise Overrun(f"takes more than its limit of {self._seconds:.0f} s")

    def check_size(self, size: int) -> None:
        if size > CHARACTERS and size > self._characters:
            raise Overrun(f"builds more than its limit of {self._characters:,} characters")

    @functools.cached_property
    def _characters(self) -> int:
        return CHARACTERS + CHARACTERS_PER_GIVEN_CHARACTER * len(repr(self._variables))


class _Sandbox(ImmutableSandboxedEnvironment):
    """Has the tags, filters and functions that transformers gives a chat template, and checks its `budget`."""

    intercepted_binops = frozenset({"*", "**"})

    def __init__(self, changes_lists: bool) -> None:
        usual = _compile_jinja_template("").environment
        extensions = [type(extension) for extension in usual.extensions.values()]
        super().__init__(trim_blocks=usual.trim_blocks, lstrip_blocks=usual.lstrip_blocks, extensions=extensions)
        self.changes_lists = changes_lists
        self.budget = _Budget({"messages": []})  # for the constants that Jinja works out while it compiles
        self.globals.update(usual.globals, range=_limited_range)
        self.filters.update(usual.filters, timed=self._timed, measured=self._measured)
        for name in _GROWING_FILTERS:
            self.filters[name] = self._checked_filter(name, self.filters[name])

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if self.changes_lists and type(obj) is list and attr in _LIST_CHANGES:
            return True
        return super().is_safe_attribute(obj, attr, value)

    def call(self, context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        owner = getattr(function, "__self__", None)
        if type(owner) is dict and function.__name__ == "get":
            return function(*args)  # by far the commonest call, and it can neither repeat nor build
        self.budget.check_time()
        if isinstance(owner, str):
            self.budget.check_size(_growth(function.__name__, owner, args))
        for argument in args:
            self._measured(argument)
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            self.budget.check_size(bits)
        for repeated, times in ((left, right), (right, left)):
            if isinstance(repeated, _SIZED) and isinstance(times, int):
                self.budget.check_size(len(repeated) * times)
        return super().call_binop(context, operator, left, right)

    def concat(self, pieces: Iterable[str]) -> str:  # type: ignore[override]
        """Join the output of the template, or of one of its macros."""
        kept = []
        size = 0
        for piece in pieces:
            kept.append(piece)
            size += len(piece)
            if size > CHARACTERS:
                self.budget.check_size(size)
        return "".join(kept)

    @jinja2.pass_context  # which keeps Jinja from running it once, while it compiles
    def _timed(self, _context: Any, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            self.budget.check_time()
            yield item

    def _measured(self, value: Any) -> Any:
        if isinstance(value, _SIZED):
            self.budget.check_size(len(value))
        return value

    def _checked_filter(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        first = 1 if hasattr(function, "jinja_pass_arg") else 0  # Jinja gives some filters a context of its own

        @functools.wraps(function)
        def checked(*args: Any, **kwargs: Any) -> Any:
            subject = args[first]
            arguments = (*args[first + 1 :], *kwargs.values())
            if name == "join" and arguments:  # the method has these two the other way round
                self.budget.check_size(_growth(name, arguments[0], [subject]))
            else:
                self.budget.check_size(_growth(name, subject, arguments))
            return function(*args, **kwargs)

        return checked


def _limited_range(*bounds: int) -> range:
    try:
        return safe_range(*bounds)
    except OverflowError:
        raise Overrun(f"loops over more than its limit of {MAX_RANGE:,} numbers") from None


def _growth(name: str, subject: Any, arguments: Sequence[Any]) -> int:
    """Estimate how many characters `subject.name(*arguments)` adds, before it is allowed to."""
    match name, subject, arguments:
        case "replace", str(), [str(old), str(new), *_]:
            return subject.count(old) * (len(new) - len(old))
        case "join", str(), [list() | tuple() | range() | str() as items]:
            return len(subject) * len(items)
    return max((width for width in arguments if isinstance(width, int)), default=0)


@functools.lru_cache(16)
def _compiled(text: str) -> tuple[_Sandbox, jinja2.Template]:
    sandbox = _Sandbox(changes_lists=any(f".{method}(" in text for method in _LIST_CHANGES))
    tree = sandbox.parse(text)
    for loop in list(tree.find_all(nodes.For)):
        loop.iter = _filtered(loop.iter, "timed")
    for assignment in list(tree.find_all(nodes.Assign)):
        assignment.node = _filtered(assignment.node, "measured")
    template = sandbox.from_string(tree.set_environment(sandbox))  # type: ignore[arg-type]
    template.globals = dict(template.globals)  # each render copies them, which is slow for Jinja's ChainMap
    return sandbox, template


def _filtered(value: nodes.Node, name: str) -> nodes.Filter:
    """Return the syntax tree of `value | name`."""
    return nodes.Filter(value, name, [], [], None, None, lineno=value.lineno)
