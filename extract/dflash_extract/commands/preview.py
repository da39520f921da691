"""`dflash-extract preview`: what would be learned from the data, without loading the target's weights."""

from array import array
from itertools import groupby
from typing import Any

import numpy as np
from rich.console import Console
from rich.text import Text

from dflash_extract.chat.pool import tallied_rows
from dflash_extract.chat.shapes import Tokens
from dflash_extract.chat.tally import tallying
from dflash_extract.inputs.sources import data_files
from dflash_extract.settings import PreviewSettings
from dflash_extract.target.pretrained import PretrainedTarget
from dflash_shared.errors import DFlashError
from dflash_shared.terminal import printable

_QUANTILES = {"least": 0, "median": 0.5, "90%": 0.9, "99%": 0.99, "most": 1}


def preview(settings: PreviewSettings) -> tuple[dict[str, Any], DFlashError | None]:
    """The facts, and the error that `run` would stop with on these rows."""
    lengths, supervised = array("q"), array("q")
    shown: list[dict[str, Any]] = []
    with data_files(settings) as files, tallying(settings) as tally:
        pretrained = PretrainedTarget(settings)
        max_length = min(settings.max_length, pretrained.max_positions or settings.max_length)
        for encoded in tallied_rows(
            files, "documents", pretrained, settings, max_length, tally, settings.limit or None
        ):
            for document in encoded.documents:
                lengths.append(len(document.ids))
                supervised.append(int(document.mask.sum()))
                if len(shown) < settings.show:
                    shown.append({"place": encoded.row.place, "pieces": _pieces(document, pretrained)})
    tally.report()
    facts = tally.facts() | {"documents": len(lengths), "tokens": sum(lengths), "supervised_tokens": sum(supervised)}
    spreads = {"length": _spread(lengths), "supervised_length": _spread(supervised)}
    return facts | spreads | {"limited": tally.rows == settings.limit, "shown": shown}, tally.verdict()


def print_preview(facts: dict[str, Any]) -> None:
    console = Console(soft_wrap=True, highlight=False, markup=False, emoji=False)
    coloured = console.is_terminal and not console.no_color and console.color_system is not None
    for document in facts["shown"]:
        console.print(Text(f"--- {printable(document['place'])}", "bold"))
        text = Text()
        for piece in document["pieces"]:
            words = printable(piece["text"])
            if not piece["supervised"]:
                text.append(words)
            else:  # a line break has no colour of its own
                text.append(words.replace("\n", "↵\n") if coloured else f"⟦{words}⟧", "black on green")
        console.print(text)
    share = facts["supervised_tokens"] / max(facts["tokens"], 1)
    console.print(Text(f"--- supervised tokens are {'green' if coloured else 'within ⟦ ⟧'}", "bold"))
    console.print(
        f"{facts['rows']:,} rows{' (the first; --limit 0 reads all)' if facts['limited'] else ''}, "
        f"{sum(facts['unusable'].values()):,} unusable; {facts['documents']:,} documents; "
        f"{facts['tokens']:,} tokens, {facts['supervised_tokens']:,} supervised ({share:.0%})"
    )
    for name, title in (("length", "tokens in a document"), ("supervised_length", "supervised ones")):
        if facts[name]:
            console.print(f"{title:<22}" + "  ".join(f"{label} {value:,}" for label, value in facts[name].items()))


def _pieces(document: Tokens, pretrained: PretrainedTarget) -> list[dict[str, Any]]:
    tokenizer, pieces = pretrained.optional_tokenizer, []
    for supervised, run in groupby(zip(document.ids.tolist(), document.mask.tolist(), strict=True), lambda t: t[1]):
        ids = [token for token, _ in run]
        text = tokenizer.decode(ids, clean_up_tokenization_spaces=False) if tokenizer is not None else f"{ids}"
        pieces.append({"text": text, "supervised": supervised, "ids": ids})
    return pieces


def _spread(values: "array[int]") -> dict[str, int]:
    return {name: int(np.quantile(values, at, method="nearest")) for name, at in _QUANTILES.items() if values}
