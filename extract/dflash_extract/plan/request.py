"""Resolves the flags of `dflash-extract run` against the target and the store, and refuses those that do not fit.

A `Request` has the target, its anchor layers, and what `--append` inherits. Its `Destination` is the part of the store
that it writes: a store has one part, and one more for each `--append`. The same data again goes to the part that it
began, which is how a command resumes. Nothing here loads weights or writes, so a mistake is reported at once.
"""

import os
from collections import defaultdict
from dataclasses import replace
from datetime import date
from typing import Any

from dflash_extract.calibrate.coding import Coding
from dflash_extract.checkpoint.pretrained import PretrainedTarget, announce_serving_engines
from dflash_extract.engines.startup import engine_devices, require_usable_engine
from dflash_extract.inputs.sources import DataFile, Entry, is_same_data
from dflash_extract.settings import ExtractSettings
from dflash_extract.write.writer import intact_record
from dflash_shared import drafter_files
from dflash_shared.errors import DFlashError
from dflash_shared.settings import flag, require_same, require_version, shown
from dflash_shared.storage.lease import is_empty
from dflash_shared.storage.location import Location
from dflash_shared.storage.sealed import unsealed
from dflash_shared.store import layout, records
from dflash_shared.store.layout import Manifest
from dflash_shared.store.part import Part
from dflash_shared.terminal import note
from dflash_shared.upgrade.stores import given_name, is_earlier

_NAMING_SETTINGS = ("columns", "roles", "source_column")  # which hold for new files too
# The settings that may differ between the parts of one store, besides `sample`.
READING_SETTINGS = (*_NAMING_SETTINGS, "encoding", "chat_template_kwargs", "processor_kwargs")
_PART_SETTINGS = (*READING_SETTINGS, "max_length", "val_fraction", "share_prefixes")


class Request:
    """The settings, with `layers`, `top_k` and `max_length` fitted to the target, and the things that they name."""

    def __init__(self, settings: ExtractSettings, files: list[DataFile]) -> None:
        self.store = Location(settings.store)
        self.files = files
        self.data_name = ", ".join(settings.data)
        self.inherited: dict[str, Any] = {}  # the settings that `--append` took from the store
        if settings.append:
            later = [_stored_plan(part)[1] for part in list(layout.part_locations(self.store))[1:]]
            manifests = [layout.read_manifest(self.store).manifest, *filter(None, later)]
            self.inherited = inherited_settings(settings, files, manifests)
            self.files = _with_inherited_names(files, manifests)
            settings = settings.model_copy(update=self.inherited)

        self.pretrained = pretrained = PretrainedTarget(settings, settings.dtype, settings.engine)
        pretrained.require_loadable()
        pretrained.require_served()
        if pretrained.base_model:
            note(f"the target is the adapter {pretrained.name}, merged into {pretrained.base_model}")
        self.devices: list[list[str]] = []  # for each worker, this process first
        if not settings.plan_only:  # whose flags may name GPUs that only the later run will have
            self.devices = engine_devices(pretrained, settings.device, settings.workers, settings.gpus_per_worker)

        asked_layers = settings.layers
        if settings.like:
            asked_layers = sorted({*_layers_of_drafter(settings.like, pretrained), *(asked_layers or ())})
        self.layers = anchor_layers(asked_layers, pretrained.num_layers)
        top_k = min(settings.top_k, pretrained.vocab_size)
        max_length = settings.max_length
        for file in files:
            for manifest in file.manifests:
                if "max_length" not in settings.model_fields_set:  # a store's documents are not cut again by default
                    max_length = max(max_length, manifest.settings["max_length"])
            if {manifest.chat_template for manifest in file.manifests} - {pretrained.template}:
                note(f"warning: {file.name} was made with another chat template, and its tokens are used as they are")
        max_length = min(max_length, pretrained.max_positions or max_length)
        self.settings = settings.model_copy(update={"layers": self.layers, "top_k": top_k, "max_length": max_length})
        require_usable_engine(self.settings, pretrained)
        self.serving_engines = announce_serving_engines(pretrained)


class Destination:
    """A part that is vacant, or that was begun by this very request.

    Finding it sets the date that the chat template prints to the store's, so that equal data gives equal tokens.
    """

    def __init__(self, request: Request) -> None:
        settings = request.settings
        records.require_no_removal(request.store)
        self.earlier: list[Part] = []  # the finished parts before it
        self.previous: Part | None = None  # the last of those
        while True:
            self.location = part = layout.part_location(request.store, len(self.earlier))
            self.record, manifest = _stored_plan(part)
            if manifest and manifest.template_date:
                request.pretrained.today = date.fromisoformat(manifest.template_date)
            # A part's shards are computed from its own tokens, so it can stand in for data that is gone.
            is_own_data = [file.name for file in request.files] == [str(part)]
            if manifest is None or is_own_data or _was_made_from(settings, request.files, manifest):
                break

            _require_made_alike(request, manifest, may_differ=(*_PART_SETTINGS, "sample"))
            if not settings.append:
                raise DFlashError(
                    f"{request.store} was made from other data than {request.data_name} holds; "
                    "repeat its --data, add this with --append, or choose another --store"
                )
            if not records.read_record(part, records.COMPLETE):
                fix = f"finish it with --data {manifest.sources[0].file if manifest.sources else part} before appending"
                other_fix = ", or delete it and any later part" if self.earlier else ""
                raise DFlashError(f"{part} is unfinished; {fix}{other_fix}")
            self.previous = Part(part, self.previous)
            self.earlier.append(self.previous)

        self.is_vacant = manifest is None and is_empty(part)  # nothing was there before this command
        self.begun: Manifest | None = None  # its manifest, once it has been calibrated
        if manifest:
            self._resume(request, manifest)
        elif not (self.is_vacant or self.earlier or part.read(records.record_key(records.PLAN))):  # even a damaged one
            raise DFlashError(f"{part} exists and is not a store; choose a new or empty folder as --store")

        # A store keeps its codec's sizes, which may have been chosen before `convert` dropped layers.
        # `first` is the manifest of the store's first part.
        self.first = self.earlier[0].manifest if self.earlier else self.begun
        if self.first:
            self.coding = Coding.of(self.first)
        else:
            hidden_size = request.pretrained.text_config.hidden_size
            self.coding = Coding.for_new_store(settings.codec, settings.bits, len(request.layers), hidden_size)

    def _resume(self, request: Request, manifest: Manifest) -> None:
        """Check that the request is the one that began the part, and see how far that got."""
        given = {file.sha256: file.entry.name for file in request.files[::-1] if file.entry and file.entry.is_named}
        names = defaultdict(list)
        for source in manifest.sources:
            names[source.sha256].append(source.source_name)
        for sha256, name in given.items():
            stored = names[sha256]
            if stored and name not in stored and not request.settings.source_column:
                raise DFlashError(
                    f"{request.store} has the source {name} as {stored[0]}; repeat its --data or choose another --store"
                )
        _require_made_alike(request, manifest, may_differ=())

        if manifest.id and records.committed(self.location):
            self.begun = manifest
        elif is_earlier(manifest):
            self.record = None  # no state depends on its plan yet, so it is tokenised again
        elif self.record and self.record["tokenizer"] != tokenizer_hash(request.pretrained):
            raise DFlashError(
                f"{self.location} was planned with another tokenizer or other stop tokens than --model "
                f"{request.settings.model} has; give {manifest.target.model} as it was, or choose another --store"
            )


def tokenizer_hash(pretrained: PretrainedTarget) -> str:
    """Identify the vocabulary and the stop tokens. Tokenising depends on these, and not on the weights."""
    return f"{pretrained.vocabulary_hash(len(pretrained.optional_tokenizer or ()))} {pretrained.stop_ids}"


def _require_made_alike(request: Request, manifest: Manifest, may_differ: tuple[str, ...]) -> None:
    """Refuse a part that was made with another target, other settings or another chat template."""
    # Tokenising does not depend on the weights, and the machine that does it need not have them.
    involves_weights = bool(manifest.id) and not request.settings.plan_only
    request.pretrained.require_target_of(manifest, request.store, weights=involves_weights)
    asked = {name: value for name, value in request.settings.result_settings().items() if name not in may_differ}
    require_same(manifest.settings, asked, request.store, "--store")
    if manifest.chat_template != request.pretrained.template:
        raise DFlashError(f"{request.store} was made with another chat template; repeat it or choose another --store")


def anchor_layers(asked: list[int] | None, num_layers: int) -> list[int]:
    """Check and sort the layers that were asked for, or choose the default ones."""
    last = num_layers - 2  # transformers and the engines give the very last layer's output only after the final norm
    if last < 0:
        raise DFlashError("the target has a single layer, and the last cannot be an anchor layer; give a deeper one")
    if asked is None:
        return drafter_files.evenly_spaced_layers(num_layers)
    has_repeats = len(set(asked)) < len(asked)
    if not asked or has_repeats or not all(0 <= layer <= last for layer in asked):
        raise DFlashError(
            f"--layers {shown(asked)} does not fit a target of {num_layers} layers; "
            f"give different ids from 0 to {last} (the last layer cannot be used)"
        )
    return sorted(asked)


def _layers_of_drafter(drafter: str, pretrained: PretrainedTarget) -> list[int]:
    """Return the layers that the drafter of `--like` reads, and check that it is for a target of this shape."""
    needed = (drafter_files.RUN_FILE, drafter_files.CONFIG_FILE)
    with drafter_files.drafter_folder(drafter, lambda name: name in needed) as folder:
        if (file := folder / drafter_files.RUN_FILE).is_file():
            try:
                run = unsealed(file.read_bytes())
                require_version(run["format_version"], drafter_files.RUN_VERSION, drafter)
                layers = run["drafter"]["layers"]
                hidden_size, vocab_size, depth = (run["target"][key] for key in ("width", "vocab_size", "num_layers"))
            except (ValueError, LookupError, TypeError):
                raise DFlashError(f"{file} is damaged or does not describe a run; give another --like") from None
        else:
            keys = drafter_files.published_keys(folder)  # which need not include the vocabulary size and the depth
            layers = keys["target_layer_ids"]
            hidden_size, vocab_size, depth = keys["hidden_size"], keys.get("vocab_size"), keys.get("num_target_layers")
    own_shape = (pretrained.text_config.hidden_size, pretrained.vocab_size, pretrained.num_layers)
    vocab_size = drafter_files.unless_padded(
        vocab_size, pretrained.vocab_size, len(pretrained.optional_tokenizer or ())
    )
    drafter_files.require_shape(f"--like {drafter}", (hidden_size, vocab_size, depth), pretrained.name, own_shape)
    drafter_files.require_storable_layers(f"--like {drafter}", layers, pretrained.num_layers)
    return layers


def _stored_plan(part: Location) -> tuple[records.Record | None, Manifest | None]:
    """Return the record of a part's last finished step before the shards, and any copy of its manifest that is left."""
    record = intact_record(part, records.PLAN) or records.read_planned(part)
    content = record["manifest"].encode() if record else part.read(layout.NODE)
    return record, layout.parse_manifest(content, part) if content else None


def _was_made_from(settings: ExtractSettings, files: list[DataFile], manifest: Manifest) -> bool:
    """Another sample of the same files, or all their records, is new data that can be appended."""
    if settings.append and settings.sample != manifest.settings.get("sample"):
        return False
    return is_same_data(files, manifest.data_sha256 or manifest.sources[0].sha256)


def inherited_settings(settings: ExtractSettings, files: list[DataFile], manifests: list[Manifest]) -> dict[str, Any]:
    """Return the store's value of each setting that is not given.

    A file that the store knows is read as it last was. Any other gets the first part's settings, with the latest names
    of columns and roles. It gets no `--encoding`, by which a file in UTF-8 would be misread in silence.
    """
    not_given = set(ExtractSettings.model_fields) - settings.model_fields_set - {"sample"}
    if "codec" in settings.model_fields_set:  # or the store's --bits would replace it unnoticed
        not_given.discard("bits")
    last_read = {os.path.abspath(source.file): each for each in manifests for source in each.sources}
    readers = {file.name: last_read[path] for file in files if (path := os.path.abspath(file.name)) in last_read}
    if begun := [each for each in manifests if _was_made_from(settings, files, each)]:  # by this very command
        readers = {files[0].name: begun[0]}

    values = manifests[0].settings | {"encoding": None}
    for manifest in manifests:
        values |= {name: manifest.settings[name] for name in _NAMING_SETTINGS if manifest.settings.get(name)}
    for name in filter(not_given.__contains__, _PART_SETTINGS if readers else ()):
        first, *others = readers
        values[name] = readers[first].settings.get(name)
        if other := next((file for file in others if readers[file].settings.get(name) != values[name]), None):
            raise DFlashError(
                f"{first} and {other} were extracted with different {flag(name)}; append them apart, or give that flag"
            )
    inherited = {name: value for name, value in values.items() if name in not_given}

    # Tell the user how the files will be read, and what differs from the first part.
    usual = manifests[0].settings | dict.fromkeys((*_NAMING_SETTINGS, "encoding"))
    if notable := [flag(name) for name in _PART_SETTINGS if inherited.get(name) not in (None, usual.get(name))]:
        note(f"reading the data with the store's {' and '.join(notable)}")
    return inherited


def _with_inherited_names(files: list[DataFile], manifests: list[Manifest]) -> list[DataFile]:
    """Give each `--data` that has no NAME the one that its files last had."""
    names: dict[str, str | None] = {}
    for manifest in manifests:
        given = defaultdict(set)
        for source in manifest.sources:
            given[os.path.abspath(source.file)].add(given_name(manifest, source))
        names |= {path: each.pop() for path, each in given.items() if len(each) == 1}
    entries = {}
    for file in files:
        name = names.get(os.path.abspath(file.name))
        if name and file.entry and not file.entry.is_named and name != file.entry.name:
            entries[file.entry] = Entry(file.entry.path, name, is_named=True)
    return [replace(file, entry=entries[file.entry]) if file.entry in entries else file for file in files]
