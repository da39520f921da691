"""Rows to documents, spooled to disk: two billion tokens do not belong in memory."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dflash_extract.chat import supervised_tokens
from dflash_extract.checkpoint import Checkpoint
from dflash_extract.rows import Row, read_rows
from dflash_shared.errors import DFlashError
from dflash_shared.store.layout import DOCUMENT
from dflash_shared.terminal import note, progress


@dataclass(frozen=True)
class Corpus:
    """Documents end to end, in the file's order."""

    tokens: np.ndarray
    loss_mask: np.ndarray
    index: np.ndarray  # of layout.DOCUMENT
    hashes: np.ndarray  # of each document's tokens
    samplings: list[dict[str, Any] | None]  # by a document's `source`
    token_counts: np.ndarray
    digest: str


def read_corpus(file: Path, checkpoint: Checkpoint, max_length: int, spool: Path) -> Corpus:
    index, hashes = [], []
    sources: dict[str, int] = {}
    counts = np.zeros(checkpoint.vocab_size, np.int64)
    digest = hashlib.sha256()
    start = cut = skipped = 0
    with (
        (spool / "tokens").open("wb") as token_file,
        (spool / "mask").open("wb") as mask_file,
        progress("tokenise", None, "documents") as advance,
    ):
        for row, all_tokens, all_mask in _documents(file, checkpoint):
            tokens, mask = np.array(all_tokens[:max_length], "<i4"), np.array(all_mask[:max_length], bool)
            cut += len(all_tokens) > max_length
            if not mask.any():
                skipped += 1
                continue
            token_file.write(tokens.tobytes())
            mask_file.write(mask.tobytes())
            np.add.at(counts, tokens, 1)
            token_hash = hashlib.sha256(tokens.tobytes()).digest()
            digest.update(token_hash + mask.tobytes())
            hashes.append(int.from_bytes(token_hash[:8]))
            sampling = row.fields.get("sampling")
            source = sources.setdefault(json.dumps(sampling if isinstance(sampling, dict) else None), len(sources))
            index.append((start, len(tokens), mask.sum(), (mask[:-1] & mask[1:]).sum(), source, row.line))
            start += len(tokens)
            advance(1)
    if not index:
        cure = "raise --max-length" if cut else "give rows with answers, which `dflash-extract generate` can write"
        raise DFlashError(f"{file} has no supervised token{f' within {max_length} tokens' if cut else ''}; {cure}")
    if cut:
        note(f"{file}: documents cut at {max_length:,} tokens: {cut:,}")
    if skipped:
        note(f"{file}: documents left out for having no supervised token: {skipped:,}")
    return Corpus(
        tokens=np.memmap(spool / "tokens", "<i4", "r"),
        loss_mask=np.memmap(spool / "mask", bool, "r"),
        index=np.array(index, DOCUMENT),
        hashes=np.array(hashes, np.uint64),
        samplings=[json.loads(text) for text in sources],
        token_counts=counts,
        digest=digest.hexdigest(),
    )


def _documents(file: Path, checkpoint: Checkpoint) -> Iterator[tuple[Row, list[int], list[bool]]]:
    for row in read_rows(file):
        if row.is_tokenised:
            yield row, *row.tokens_and_mask(checkpoint.vocab_size)
            continue
        for tokens, mask in supervised_tokens(row, checkpoint) or [([], [])]:
            if max(tokens, default=0) >= checkpoint.vocab_size:
                raise row.error(f"token {max(tokens)} is not in the target's embedding; remove its text from the row")
            yield row, tokens, mask
