"""The facts that `dflash-extract info` prints."""

import json
from pathlib import Path
from typing import Any

from dflash_shared.errors import DFlashError
from dflash_shared.store import layout


def describe(store: Path) -> dict[str, Any]:
    manifest = layout.read_manifest(store)
    records = layout.committed(store)
    complete = layout.COMPLETE in records
    sizes = {file: size for record in records - {layout.COMPLETE} for file, size in _sizes(store, record).items()}
    splits = manifest.splits
    tokens = sum(split.tokens for split in splits.values())
    main = "train" if splits["train"].tokens else "val"

    def per_token(prefixes: tuple[str, ...], count: int) -> float | None:
        return sum(size for file, size in sizes.items() if file.startswith(prefixes)) / count if complete else None

    return {
        "model": manifest.target.model,
        "revision": manifest.target.revision,
        "documents": sum(split.documents for split in splits.values()),
        "tokens": tokens,
        "supervised_tokens": sum(split.supervised_tokens for split in splits.values()),
        "splits": {name: split.model_dump() for name, split in splits.items()},
        "layers": manifest.layers,
        "width": manifest.target.width,
        "codec": manifest.settings["codec"],
        "top_k": manifest.top_k,
        "final_hidden": manifest.final_hidden,
        "complete": complete,
        "shards": len(manifest.shards()),
        "committed_shards": len(records - {layout.PLAN, layout.COMPLETE}),
        "bytes": sum(sizes.values()),
        "state_bytes_per_token": per_token((f"{main}/hidden/",), splits[main].tokens),
        "bytes_per_token": per_token(tuple(f"{split}/" for split in splits), tokens),
        "id": manifest.id,
        "format_version": manifest.format_version,
    }


def _sizes(store: Path, record: str) -> dict[str, int]:
    file = layout.record_path(store, record)
    try:
        return dict(json.loads(file.read_bytes())["bytes"])
    except (ValueError, LookupError, TypeError):
        raise DFlashError(f"the commit record {file} is damaged; copy the store again or extract a new one") from None
