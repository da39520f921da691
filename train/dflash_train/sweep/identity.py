"""What makes two runs of a sweep the same run, and the names under which a run and its scores are kept.

A run is known by its store, its resolved settings and its starting weights, not by its variant's name. So a renamed
variant or a grown grid repeats no work, and a changed setting gets a new run. These digests are in the names of
stored files: a change to what goes into one makes every existing sweep start again.
"""

import hashlib
import json
import re
from typing import Any

import numpy as np
import xxhash

from dflash_shared.store.reader import Store
from dflash_shared.upgrade import CHANGED_DEFAULTS, upgraded_settings, was_uncorrected
from dflash_train.formats.checkpoints import record_of
from dflash_train.settings import ReplaySettings, ResolvedSettings
from dflash_train.sweep.file import Variant
from dflash_train.training.origin import Origin

Identity = dict[str, Any]  # as sweep.json holds it

_SEEN_IN_RESULTS = {"precision", "eval_every", "eval_documents"}  # though a lone run may be resumed with others
_COUNTED_OTHERWISE = {"store", "add_store", "keep_stores", "epochs"}  # as the stores' ids, and as a number of steps
_DIGEST_LENGTH = 10
_LONGEST_SLUG = 60


class KnownRuns:
    """Every run that was ever planned in a sweep's folder."""

    def __init__(self, earlier: dict[str, Identity]) -> None:
        self.identities = dict(earlier)  # by the run's name
        self.kept: dict[str, Any] = {}  # the settings in which resumed runs differ from today's defaults
        self._names = {digest(identity): name for name, identity in earlier.items()}
        upgraded = [name for name, run in earlier.items() if upgraded_settings(run["settings"]) != run["settings"]]
        self.uncorrected = {name for name in upgraded if was_uncorrected(earlier[name]["settings"])}
        self._upgraded = sorted(upgraded, key=lambda name: name in self.uncorrected)  # a corrected twin comes first

    def register(self, identity: Identity, variant: Variant, seed: int) -> str:
        """Return the run's name. A run that is known already keeps the name that it has."""
        for name in self._upgraded:
            if _is_same_run(self.identities[name], identity, variant):
                return name
        key = digest(identity)
        name = self._names.setdefault(key, f"{_slug(variant.name)}-seed{seed}-{key}")
        self.identities[name] = identity
        return name

    def kept_settings(self, name: str, identity: Identity) -> dict[str, Any]:
        """Return the settings that a known run was planned with, where today's defaults differ."""
        settings = upgraded_settings(self.identities[name]["settings"])
        kept = {key: value for key, value in settings.items() if identity["settings"][key] != value}
        self.kept |= kept
        return kept


def _is_same_run(known: Identity, wanted: Identity, variant: Variant) -> bool:
    """A setting that is newer than the known run, or whose default is, counts only if the sweep file gives it."""
    settings = upgraded_settings(known["settings"])
    newer = settings.keys() - known["settings"].keys()
    newer |= {key for key, change in CHANGED_DEFAULTS.items() if (settings[key], wanted["settings"][key]) == change}
    newer -= variant.settings.model_fields_set
    return known | {"settings": settings | {key: wanted["settings"][key] for key in newer}} == wanted


def run_identity(
    variant: Variant, settings: ResolvedSettings, store_ids: list[str], start_digest: str | None
) -> Identity:
    """Return all that sets this run apart from others."""
    # A setting that the variant changes counts even if it cannot change the result, since it may be what is timed.
    also_counted = (_SEEN_IN_RESULTS | set(variant.changes)) - _COUNTED_OTHERWISE
    counted = settings.result_settings() | settings.model_dump(mode="json", include=also_counted)
    identity: Identity = {"store_id": store_ids[0], "settings": counted}
    if store_ids[1:]:
        identity["added_store_ids"] = store_ids[1:]
    if start_digest:
        identity["start"] = start_digest
    return identity


def origin_digest(origin: Origin) -> str | None:
    """Tell one start from another by its weights, since a name may come to stand for others."""
    if origin.parent and origin.parent_folder:
        return digest([origin.parent.step, record_of(origin.parent_folder, origin.parent.step).get("files")])
    if origin.drafter is None:
        return None
    return xxhash.xxh3_64_hexdigest(origin.drafter.fc.weight.detach().numpy().tobytes())


def scores_key(run_name: str, store: Store, replay: ReplaySettings) -> str:
    """Return where a run's scores go. Each way to evaluate has a folder, so a new [eval] trains nothing again."""
    settings = replay.model_dump(mode="json", exclude={"store", "speculative_tokens", "costs"})
    if replay.speculative_tokens or replay.costs:  # the scores are the same whatever the costs file holds
        settings["draft_lengths"] = [replay.speculative_tokens, bool(replay.costs)]
    linked = store.conversations(replay.split).ids
    if len(np.unique(linked)) < len(linked):  # scores without conversations, from an earlier release, would be wrong
        settings["by_conversation"] = True
    folder = digest([store.manifest.id, settings])
    return f"scores/{folder}/{run_name}.json"


def digest(value: Any) -> str:
    """Return a short hash of a JSON value."""
    text = json.dumps(value, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:_DIGEST_LENGTH]


def _slug(variant_name: str) -> str:
    """Make a variant's name safe for a folder."""
    safe = re.sub(r"[^a-z0-9.]+", "-", variant_name.lower())
    return safe[:_LONGEST_SLUG].strip("-.") or "variant"
