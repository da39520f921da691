"""Probes: tiny conversations that are rendered to see what a chat template does, and helpers to read the output.

A probe's texts are nonsense that no template contains or would alter, so each can be searched for. What stands around
them is the template's *markup*. A *tag* is a piece of markup such as `<|end|>`, `</think>` or `[INST]`.
"""

import re
from os.path import commonprefix

from dflash_extract.conversations.types import Call, Message

USER_TEXT = "Qzq1Qzq"
ANSWER_TEXT = "Qzq2Qzq"  # also the name of the function that CALL calls
OTHER_TEXT = "Qzq3Qzq"  # for whatever else a probe looks for
REASONING_TEXT = "Qzq4Qzq"
ARGUMENT_TEXT = "Qzq5Qzq"
# Some templates write a call's id in place of its name, and others insist on nine letters or digits.
CALL_ID = "Qzq6Qzq00"

USER = Message("user", USER_TEXT)
OTHER_USER = Message("user", OTHER_TEXT)
ANSWER = Message("assistant", ANSWER_TEXT)
CALL = Message("assistant", "", calls=(Call(ANSWER_TEXT, {"key": ARGUMENT_TEXT}, CALL_ID),))
CALL_WITH_TEXT = Message("assistant", OTHER_TEXT, calls=CALL.calls)
RESULT = Message("tool", OTHER_TEXT, name=ANSWER_TEXT, call_id=CALL_ID)
TOOL = {
    "type": "function",
    "function": {"name": "tool", "description": "A tool.", "parameters": {"type": "object", "properties": {}}},
}

TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z][A-Z_ ]*\]")
MATCHES_NOTHING = "(?!)"


def shared_start(one: str, other: str) -> str:
    """Return what two texts both start with, but no part of a tag: `<plan>` and `<reply>` share nothing."""
    length = len(commonprefix([one, other]))  # noqa: RUF071
    for tag in TAG.finditer(one):
        if tag.start() < length < tag.end():
            return one[: tag.start()]
    return one[:length]


def between(text: str, earlier: str, later: str) -> str:
    """Return what stands between the last `later` and the last `earlier` before it, or "" if either is missing."""
    return after(text.rpartition(later)[0], earlier)


def after(text: str, earlier: str) -> str:
    """Return what follows the last `earlier`, or "" if it is missing."""
    _, found, tail = text.rpartition(earlier)
    return tail if found else ""


def words_of(markup: str) -> list[str]:
    """Split markup into its tags and the words between them."""
    return TAG.sub(r" \g<0> ", markup).split()


def loose_pattern(words: list[str]) -> str:
    """Return a regular expression for these words with any white space between them, since templates vary in that."""
    return r"\s*".join(re.escape(word) for word in words)
