"""`dflash-extract preview` shows the data's documents and loss masks, without loading the target's weights."""

from array import array
from collections.abc import Iterator
from itertools import islice, pairwise
from typing import Any

import numpy as np
from rich.console import Console
from rich.text import Text

from dflash_extract.checkpoint.pretrained import PretrainedTarget, announce_serving_engines
from dflash_extract.conversations.types import Tokens
from dflash_extract.images import keys
from dflash_extract.inputs.files import read_records
from dflash_extract.inputs.sources import data_files
from dflash_extract.settings import PreviewSettings
from dflash_extract.tokenise.counts import counting_records
from dflash_extract.tokenise.encoder import Encoder
from dflash_extract.tokenise.pool import encode_and_count
from dflash_shared.errors import DFlashError
from dflash_shared.store.sources import SourceCounts, abridged, add_counts, largest_first
from dflash_shared.terminal import printable


def preview(settings: PreviewSettings) -> tuple[dict[str, Any], DFlashError | None]:
    """Return the facts that `--json` prints, and the error that `run` would stop with on these records, if any."""
    lengths = array("q")
    supervised_lengths = array("q")
    images = image_tokens = 0
    sources: SourceCounts = {}
    shown: list[dict[str, Any]] = []
    with data_files(settings) as files, counting_records(settings, files, settings.limit) as counts:
        pretrained = PretrainedTarget(settings)
        max_length = min(settings.max_length, pretrained.max_positions or settings.max_length)
        encoder = Encoder(pretrained, settings, max_length)
        records = islice(read_records(files, settings), settings.limit or None)  # --limit 0 reads all
        for encoded in encode_and_count(records, encoder, Encoder.documents, counts):
            for document in encoded.documents:
                lengths.append(len(document.ids))
                supervised_lengths.append(int(document.mask.sum()))
                images += len(document.images)
                image_tokens += sum(end - begin for begin, end, _ in keys.images_in(document.ids))
                sizes = {"documents": 1, "tokens": lengths[-1], "supervised_tokens": supervised_lengths[-1]}
                add_counts(sources, encoded.source, **sizes)
                if len(shown) < settings.show:
                    shown.append({"place": encoded.record.place, "pieces": list(_pieces(document, pretrained))})
    counts.report()
    facts = counts.facts() | {
        "documents": len(lengths),
        "tokens": sum(lengths),
        "supervised_tokens": sum(supervised_lengths),
        "images": images,
        "image_tokens": image_tokens,
        "sources": sources,
        "length": _quantiles(lengths),
        "supervised_length": _quantiles(supervised_lengths),
        "limited": counts.records == settings.limit,
        "shown": shown,
        "serving_engines": announce_serving_engines(pretrained),
    }
    return facts, counts.error()


def print_preview(facts: dict[str, Any]) -> None:
    """Print the sample documents with their supervised tokens marked, then the totals and the lengths."""
    console = Console(soft_wrap=True, highlight=False, markup=False, emoji=False)
    coloured = console.is_terminal and not console.no_color and console.color_system is not None
    for document in facts["shown"]:
        console.print(Text(f"--- {printable(document['place'])}", "bold"))
        text = Text()
        for piece in document["pieces"]:
            words = printable(piece["text"])
            if piece["supervised"]:  # a bare line break would show no colour
                text.append(words.replace("\n", "↵\n") if coloured else f"⟦{words}⟧", "black on green")
            else:
                text.append(words)
        console.print(text)
    marking = "green" if coloured else "within ⟦ ⟧"
    console.print(Text(f"--- supervised tokens are {marking}", "bold"))
    limited = " (the first; --limit 0 reads all)" if facts["limited"] else ""
    unusable = sum(facts["unusable"].values())
    share = facts["supervised_tokens"] / max(facts["tokens"], 1)
    console.print(
        f"{facts['rows']:,} records{limited}, {unusable:,} unusable; {facts['documents']:,} documents; "
        f"{facts['tokens']:,} tokens, {facts['supervised_tokens']:,} supervised ({share:.0%})"
        + (f", {facts['image_tokens']:,} in {facts['images']:,} images" if facts["images"] else "")
    )
    amounts = "{}: {documents:,} documents; {tokens:,} tokens, {supervised_tokens:,} supervised"
    for line in abridged([amounts.format(name, **counts) for name, counts in largest_first(facts["sources"]).items()]):
        console.print(printable(f"  {line}"))
    for key, title in (("length", "tokens in a document"), ("supervised_length", "supervised ones")):
        if facts[key]:
            quantiles = "  ".join(f"{label} {value:,}" for label, value in facts[key].items())
            console.print(f"{title:<22}{quantiles}")


def _pieces(document: Tokens, pretrained: PretrainedTarget) -> Iterator[dict[str, Any]]:
    """Split a document around its images and wherever its mask changes, and decode each piece."""
    tokenizer = pretrained.optional_tokenizer
    spans = {begin: end for begin, end, _ in keys.images_in(document.ids)}
    changes = np.flatnonzero(np.diff(document.mask)) + 1
    for begin, end in pairwise(sorted({0, *changes, *spans, *spans.values(), len(document.ids)})):
        ids = keys.plain(document.ids[begin:end], pretrained.image_token_id or 0).tolist()
        text = tokenizer.decode(ids, clean_up_tokenization_spaces=False) if tokenizer else str(ids)
        text = f"[image of {len(ids):,} tokens]" if begin in spans else text
        yield {"text": text, "supervised": bool(document.mask[begin]), "ids": ids}


def _quantiles(values: "array[int]") -> dict[str, int]:
    shares = {"least": 0, "median": 0.5, "90%": 0.9, "99%": 0.99, "most": 1} if values else {}
    return {label: int(np.quantile(values, share, method="nearest")) for label, share in shares.items()}
