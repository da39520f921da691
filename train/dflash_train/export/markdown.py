"""Quotes a user's text in Markdown, so that none of it is rendered as markup."""

import re


def code(text: str) -> str:
    """Return the text as inline code on one line."""
    text = " ".join(text.split())
    if "`" not in text:
        return f"`{text}`"
    fence = _fence(text, shortest=1)
    return f"{fence} {text} {fence}"  # the spaces keep a backtick at either end from joining the fence


def code_block(language: str, text: str) -> str:
    fence = _fence(text, shortest=3)
    return f"{fence}{language}\n{text}\n{fence}"


def _fence(text: str, shortest: int) -> str:
    """Return more backticks than the text has in a row, so that nothing in it can end the code early."""
    longest_run = max((len(run) for run in re.findall("`+", text)), default=0)
    return "`" * max(shortest, longest_run + 1)
