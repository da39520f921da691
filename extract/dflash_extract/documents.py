"""Rows to documents, spooled to disk: two billion tokens do not belong in memory."""

import hashlib
import json
from array import array
from collections.abc import Container, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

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

    spool: IO[bytes]  # each one's tokens, then its mask
    index: np.ndarray  # of layout.DOCUMENT
    samplings: list[dict[str, Any] | None]  # by a document's `source`
    token_counts: np.ndarray
    digest: str

    def read(self, document: np.void) -> tuple[np.ndarray, np.ndarray]:
        """Its tokens and its loss mask."""
        length = int(document["length"])
        self.spool.seek(5 * int(document["start"]))
        return np.frombuffer(self.spool.read(4 * length), "<i4"), np.frombuffer(self.spool.read(length), bool)


def read_corpus(
    file: Path, checkpoint: Checkpoint, max_length: int, spool: IO[bytes], stored: Container[int]
) -> Corpus:
    """stored: the hashes of documents that the store has already, which are left out."""
    index = array("q")
    sources: dict[str, int] = {}
    counts = np.zeros(checkpoint.vocab_size, np.int64)
    digest = hashlib.sha256()
    start = cut = skipped = known = 0
    with progress("tokenise", None, "documents") as advance:
        for row, all_tokens, all_mask in _documents(file, checkpoint):
            tokens, mask = np.array(all_tokens[:max_length], "<i4"), np.array(all_mask[:max_length], bool)
            cut += len(all_tokens) > max_length
            if not mask.any():
                skipped += 1
                continue
            token_hash = hashlib.sha256(tokens.tobytes()).digest()
            short_hash = int.from_bytes(token_hash[:8]) >> 1
            if short_hash in stored:
                known += 1
                continue
            spool.write(tokens.tobytes() + mask.tobytes())
            np.add.at(counts, tokens, 1)
            digest.update(token_hash + mask.tobytes())
            sampling = row.fields.get("sampling")
            source = sources.setdefault(json.dumps(sampling if isinstance(sampling, dict) else None), len(sources))
            anchors = (mask[:-1] & mask[1:]).sum()
            index.extend((start, len(tokens), mask.sum(), anchors, source, row.line, short_hash))
            start += len(tokens)
            advance(1)
    if known and not index:
        raise DFlashError(f"the store has every document of {file} already; give a file with new ones")
    if not index:
        cure = "raise --max-length" if cut else "give rows with answers, which `dflash-extract generate` can write"
        raise DFlashError(f"{file} has no supervised token{f' within {max_length} tokens' if cut else ''}; {cure}")
    if cut:
        note(f"{file}: documents cut at {max_length:,} tokens: {cut:,}")
    if skipped:
        note(f"{file}: documents left out for having no supervised token: {skipped:,}")
    if known:
        note(f"{file}: documents left out for being in the store already: {known:,}")
    return Corpus(
        spool=spool,
        index=np.array(index, "<i8").view(DOCUMENT),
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
