"""Finding the part of the store that a request writes, and refusing a request that does not fit the store.

A store has one part, and one more for each `--append`. The same data again goes to the part that it began, which is
how a command resumes. Nothing is written here.
"""

from collections import defaultdict
from dataclasses import dataclass
from datetime import date

from dflash_extract.plan.draft import Draft, read_draft, tokenizer_hash
from dflash_extract.plan.request import PART_SETTINGS, Request, was_made_from
from dflash_extract.store.damage import intact_manifest, intact_record
from dflash_shared.errors import DFlashError
from dflash_shared.settings import require_same
from dflash_shared.storage.lease import is_empty
from dflash_shared.storage.location import Location
from dflash_shared.store import layout, records
from dflash_shared.store.layout import Manifest
from dflash_shared.store.part import Part


@dataclass(frozen=True)
class Destination:
    """A part that is vacant, or that was begun by this very request."""

    location: Location
    begun: Manifest | None  # its manifest, unless it is vacant or only planned
    earlier: list[Part]  # the finished parts before it
    draft: Draft | None = None  # what `--plan-only` left, until the plan is committed

    @property
    def number(self) -> int:
        return len(self.earlier)

    @property
    def is_of_earlier_format(self) -> bool:
        return self.begun is not None and self.begun.format_version < layout.FORMAT_VERSION

    @property
    def previous(self) -> Part | None:
        return self.earlier[-1] if self.earlier else None

    @property
    def first_part(self) -> Part | None:
        """The store's first part, or None if this is that one."""
        return self.earlier[0] if self.earlier else None


def find_destination(request: Request) -> Destination:
    """This also sets the date that the chat template prints to the store's, so that equal rows give equal tokens."""
    earlier: list[Part] = []
    for location in layout.part_locations(request.store):
        plan_record = intact_record(location, records.PLAN)
        draft = None if plan_record else read_draft(location)
        manifest = draft.manifest if draft else intact_manifest(location)
        if manifest is None:
            _require_vacant(location)
            return Destination(location, None, earlier)

        if manifest.template_date:
            request.pretrained.today = date.fromisoformat(manifest.template_date)
        if was_made_from(request.settings, request.files, manifest):
            _require_same_names(request, manifest)
            _require_made_alike(request, manifest, may_differ=())
            if manifest.format_version < layout.FORMAT_VERSION and not records.committed(location):
                return Destination(location, None, earlier)  # it is planned anew
            if draft:
                _require_same_tokenizer(request, draft, location)
            return Destination(location, manifest if manifest.id else None, earlier, draft)

        _require_made_alike(request, manifest, may_differ=(*PART_SETTINGS, "sample"))
        _require_can_append_after(request, location, manifest, is_first=not earlier)
        earlier.append(Part(location, earlier[-1] if earlier else None))
    return Destination(layout.part_location(request.store, len(earlier)), None, earlier)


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


def _require_vacant(part: Location) -> None:
    has_damaged_record = bool(part.read(records.record_key(records.PLAN)))
    if not has_damaged_record and not is_empty(part):
        raise DFlashError(f"{part} exists and is not a store; choose a new or empty folder as --store")


def _require_made_alike(request: Request, manifest: Manifest, may_differ: tuple[str, ...]) -> None:
    """Refuse a part that was made with another target, other settings or another chat template."""
    # A draft does not depend on the weights, and the machine that makes one need not have them.
    involves_weights = bool(manifest.id) and not request.settings.plan_only
    request.pretrained.require_target_of(manifest, request.store, weights=involves_weights)
    asked = {name: value for name, value in request.settings.result_settings().items() if name not in may_differ}
    require_same(manifest.settings, asked, request.store, "--store")
    if manifest.chat_template != request.pretrained.template:
        raise DFlashError(f"{request.store} was made with another chat template; repeat it or choose another --store")


def _require_same_tokenizer(request: Request, draft: Draft, part: Location) -> None:
    if draft.tokenizer != tokenizer_hash(request.pretrained):
        raise DFlashError(
            f"{part} was planned with another tokenizer or other stop tokens than --model {request.settings.model} "
            f"has; give {draft.manifest.target.model} as it was, or choose another --store"
        )


def _require_can_append_after(request: Request, part: Location, manifest: Manifest, *, is_first: bool) -> None:
    if not request.settings.append:
        raise DFlashError(
            f"{request.store} was made from other data than {request.data_name} holds; "
            "repeat its --data, add this with --append, or choose another --store"
        )
    if not records.read_record(part, records.COMPLETE):
        cure = f"finish it with --data {manifest.sources[0].file} before appending"
        if not is_first:
            cure += ", or delete it and any later part"
        raise DFlashError(f"{part} is unfinished; {cure}")
