"""Takes out of a manifest all that says where its data and its target came from, so that a store can be published.

The conversations themselves stay. Only the manifest holds names: a store's other files have numbers and hashes alone.
"""

import re
from collections.abc import Mapping
from typing import Any

from dflash_shared.store.layout import Manifest, Source
from dflash_shared.store.sources import SourceCounts, add_counts

ANONYMOUS_NAME = re.compile(r"source-\d+")  # what `convert --anonymise` calls a source
_LOCAL_TARGET = "TARGET"
_PUBLIC_SAMPLING = ("weights", "temperature")  # by which `eval` knows the target's own greedy answers
_NAMING_SETTINGS = ("source_column", "columns", "roles")
_PATH = re.compile(r"[/\\]|\.(jsonl?|parquet|csv|txt|safetensors|pt|bin)$")


def anonymous(manifest: Manifest, names: Mapping[str, str]) -> Manifest:
    """Return the manifest with each source under its new name, and without a file name, a path or a column's name."""
    sources = []
    for source in manifest.sources:
        name = names[source.source_name]
        sampling = {key: value for key, value in (source.sampling or {}).items() if key in _PUBLIC_SAMPLING}
        sources.append(Source(file=name, name=name, unit=source.unit, sha256="", sampling=sampling or None))
    counts: SourceCounts = {}
    for name, sizes in manifest.source_counts.items():
        add_counts(counts, names[name], **sizes)

    target = manifest.target.model_copy()
    if not target.revision:  # only a model from the Hub has one
        target.model = _LOCAL_TARGET
    if target.base_model and not target.base_revision:
        target.base_model = _LOCAL_TARGET
    changes = {
        "sources": sources,
        "source_counts": counts,
        "rows": {},
        "target": target,
        "target_config": _without_paths(manifest.target_config),
        "settings": {name: value for name, value in manifest.settings.items() if name not in _NAMING_SETTINGS},
    }
    return manifest.model_copy(update=changes)


def _without_paths(value: Any) -> Any:
    """A config may record the folders of the model, of its vision tower or of its calibration data, at any depth."""
    if isinstance(value, dict):
        return {key: _without_paths(inner) for key, inner in value.items() if not key.endswith(("_path", "_dir"))}
    if isinstance(value, list):
        return [_without_paths(inner) for inner in value]
    return "" if isinstance(value, str) and _PATH.search(value) else value
