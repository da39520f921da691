"""Finds its way in the markup that a template writes around messages. A *tag* is `<|end|>`, `</think>` or `[INST]`."""

import re

TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z][A-Z_ ]*\]")


def shared_start(one: str, other: str) -> str:
    """Return what two texts both start with, but no part of a tag: `<plan>` and `<reply>` share nothing."""
    length = 0
    while length < min(len(one), len(other)) and one[length] == other[length]:
        length += 1
    for tag in TAG.finditer(one):
        if tag.start() < length < tag.end():
            return one[: tag.start()]
    return one[:length]


def from_last_tag(text: str) -> str:
    """Return the end of the text, from its last tag on. A text without tags is returned whole."""
    starts = [tag.start() for tag in TAG.finditer(text)]
    return text[max(starts, default=0) :]


def between(text: str, earlier: str, later: str) -> str:
    """Return what stands between the last `later` and the last `earlier` before it, or "" if either is missing."""
    head, _, _ = text.rpartition(later)
    _, found, middle = head.rpartition(earlier)
    return middle if found else ""


def after(text: str, earlier: str) -> str:
    """Return what follows the last `earlier`, or "" if it is missing."""
    _, found, tail = text.rpartition(earlier)
    return tail if found else ""


def words_of(markup: str) -> list[str]:
    """Split markup into its tags and the words between them."""
    return TAG.sub(r" \g<0> ", markup).split()


def loosely(words: list[str]) -> str:
    """Return a pattern for these words with any white space between them, since templates vary in that."""
    return r"\s*".join(re.escape(word) for word in words)
