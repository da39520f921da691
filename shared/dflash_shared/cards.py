"""Renders the cards that go to the Hub, with users' text only as code, so that none of it is rendered as markup."""

import json
import re
import shlex
from importlib.metadata import version
from importlib.resources import files
from typing import Any

import jinja2

CARD = "README.md"


def render_card(package: str, **values: Any) -> str:
    """Fill in the package's `card.jinja`."""
    environment = jinja2.Environment(undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"code": code, "code_block": _code_block, "commas": "{:,}".format}
    environment.filters |= {"quote": shlex.quote, "repr": repr, "json": json.dumps}
    environment.filters["cell"] = lambda text: code(text).replace("|", r"\|")  # a bar would end a table's cell
    template = environment.from_string(files(package).joinpath("card.jinja").read_text(encoding="utf-8"))
    return template.render(version=version("dflash-offline"), **values)


def code(text: str) -> str:
    """Return the text as inline code on one line."""
    text = " ".join(text.split())
    fence = _fence(text, shortest=1)
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"  # the spaces keep its backticks off the fence


def _code_block(text: str, language: str) -> str:
    fence = _fence(text, shortest=3)
    return f"{fence}{language}\n{text.strip()}\n{fence}\n"


def _fence(text: str, shortest: int) -> str:
    """Return more backticks than the text has in a row, so that nothing in it can end the code early."""
    longest_run = max((len(run) for run in re.findall("`+", text)), default=0)
    return "`" * max(shortest, longest_run + 1)
