"""Finds the part of the store that a request writes, and refuses a request that does not fit the store.

A store has one part, and one more for each `--append`. The same data again goes to the part that it began, which is
how a command resumes. Nothing is written here.
"""

import hashlib
import json
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from datetime import date

import numpy as np

from dflash_extract.calibrate.coding import Coding
from dflash_extract.checkpoint.pretrained import PretrainedTarget
from dflash_extract.plan import earlier_formats
from dflash_extract.plan.request import PART_SETTINGS, Request, stored_plan, was_made_from
from dflash_extract.write.writer import open_damaged
from dflash_shared.errors import DFlashError
from dflash_shared.settings import require_same
from dflash_shared.storage.lease import is_empty
from dflash_shared.storage.location import Location
from dflash_shared.store import layout, records
from dflash_shared.store.layout import Manifest
from dflash_shared.store.part import READ_ERRORS, Part


@dataclass(frozen=True)
class Destination:
    """A part that is vacant, or that was begun by this very request."""

    location: Location
    earlier: list[Part]  # the finished parts before it
    coding: Coding
    record: records.Record | None  # of its last finished step before the shards
    begun: Manifest | None  # its manifest, once it has been calibrated
    is_vacant: bool

    @property
    def number(self) -> int:
        return len(self.earlier)

    @property
    def previous(self) -> Part | None:
        return self.earlier[-1] if self.earlier else None

    def intact_indexes(self) -> dict[str, np.ndarray]:
        """Return the stored index of each split that can still be read."""
        assert self.begun
        indexes = {}
        for split in layout.SPLITS:
            with suppress(records.Damage, *READ_ERRORS):
                indexes[split] = open_damaged(self.location, self.begun, f"{split}/documents/").index(split)
        return indexes


def find_destination(request: Request) -> Destination:
    """This also sets the date that the chat template prints to the store's, so that equal data gives equal tokens."""
    earlier: list[Part] = []
    while True:
        part = layout.part_location(request.store, len(earlier))
        record, manifest = stored_plan(part)
        if manifest and manifest.template_date:
            request.pretrained.today = date.fromisoformat(manifest.template_date)
        if manifest is None or was_made_from(request.settings, request.files, manifest):
            break
        _require_made_alike(request, manifest, may_differ=(*PART_SETTINGS, "sample"))
        _require_can_append_after(request, part, manifest, is_first=not earlier)
        earlier.append(Part(part, earlier[-1] if earlier else None))

    is_vacant = manifest is None and is_empty(part)
    if not (is_vacant or manifest or earlier or part.read(records.record_key(records.PLAN))):  # even a damaged record
        raise DFlashError(f"{part} exists and is not a store; choose a new or empty folder as --store")
    begun = None
    if manifest:
        _require_same_names(request, manifest)
        _require_made_alike(request, manifest, may_differ=())
        if manifest.id and records.committed(part):
            begun = manifest
        elif earlier_formats.is_earlier(manifest):
            record = None  # no state depends on its plan yet, so it is tokenised again
        elif record and record["tokenizer"] != tokenizer_hash(request.pretrained):
            raise DFlashError(
                f"{part} was planned with another tokenizer or other stop tokens than --model "
                f"{request.settings.model} has; give {manifest.target.model} as it was, or choose another --store"
            )

    # A store keeps its codec's sizes, which may have been chosen before `convert` dropped layers.
    if first := earlier[0].manifest if earlier else begun:
        coding = Coding.of(first)
    else:
        shape = (len(request.layers), request.pretrained.text_config.hidden_size)
        coding = Coding.for_new_store(request.settings.codec, request.settings.bits, *shape)
    return Destination(part, earlier, coding, record, begun, is_vacant)


def tokenizer_hash(pretrained: PretrainedTarget) -> str:
    """Identify the vocabulary and the stop tokens. Tokenising depends on these, and not on the weights."""
    tokenizer = pretrained.optional_tokenizer
    vocabulary = {} if tokenizer is None else tokenizer.get_vocab()
    return hashlib.sha256(json.dumps([vocabulary, pretrained.stop_ids], sort_keys=True).encode()).hexdigest()


def _require_same_names(request: Request, manifest: Manifest) -> None:
    if request.settings.source_column:
        return
    given = {file.sha256: file.entry.name for file in request.files[::-1] if file.entry and file.entry.is_named}
    names = defaultdict(list)
    for source in manifest.sources:
        names[source.sha256].append(source.source_name)
    for sha256, name in given.items():
        stored = names[sha256]
        if stored and name not in stored:
            raise DFlashError(
                f"{request.store} has the source {name} as {stored[0]}; repeat its --data or choose another --store"
            )


def _require_made_alike(request: Request, manifest: Manifest, may_differ: tuple[str, ...]) -> None:
    """Refuse a part that was made with another target, other settings or another chat template."""
    # Tokenising does not depend on the weights, and the machine that does it need not have them.
    involves_weights = bool(manifest.id) and not request.settings.plan_only
    request.pretrained.require_target_of(manifest, request.store, weights=involves_weights)
    asked = {name: value for name, value in request.settings.result_settings().items() if name not in may_differ}
    require_same(manifest.settings, asked, request.store, "--store")
    if manifest.chat_template != request.pretrained.template:
        raise DFlashError(f"{request.store} was made with another chat template; repeat it or choose another --store")


def _require_can_append_after(request: Request, part: Location, manifest: Manifest, *, is_first: bool) -> None:
    if not request.settings.append:
        raise DFlashError(
            f"{request.store} was made from other data than {request.data_name} holds; "
            "repeat its --data, add this with --append, or choose another --store"
        )
    if not records.read_record(part, records.COMPLETE):
        fix = f"finish it with --data {manifest.sources[0].file} before appending"
        if not is_first:
            fix += ", or delete it and any later part"
        raise DFlashError(f"{part} is unfinished; {fix}")
