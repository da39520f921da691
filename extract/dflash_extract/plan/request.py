"""Resolves the flags of `dflash-extract run` once: the target, its anchor layers, and what `--append` inherits.

This loads no weights and writes nothing, so a mistake in the flags is reported at once.
"""

import os
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

from dflash_extract.checkpoint.pretrained import PretrainedTarget
from dflash_extract.engines.startup import engine_devices, require_usable_engine
from dflash_extract.inputs.sources import DataFile, Entry, is_same_data, joint_sha256
from dflash_extract.plan import earlier_formats
from dflash_extract.settings import ExtractSettings
from dflash_extract.write.writer import intact_record
from dflash_shared.drafter_files import (
    CONFIG_FILE,
    RUN_FILE,
    RUN_VERSION,
    drafter_folder,
    published_keys,
    require_shape,
    require_storable_layers,
    unless_padded,
)
from dflash_shared.engines import RELEASES, Family, architectures_of
from dflash_shared.errors import DFlashError
from dflash_shared.settings import flag, require_version, shown
from dflash_shared.storage.location import Location
from dflash_shared.storage.sealed import unsealed
from dflash_shared.store import layout, records
from dflash_shared.store.layout import Manifest
from dflash_shared.store.records import read_planned
from dflash_shared.terminal import note

_DEFAULT_LAYER_COUNT = 5
_NAMING_SETTINGS = ("columns", "roles", "source_column")  # which hold for new files too
# The settings that may differ between the parts of one store, besides `sample`.
PART_SETTINGS = (*_NAMING_SETTINGS, "encoding", "chat_template_kwargs", "max_length", "val_fraction", "share_prefixes")


@dataclass(frozen=True)
class Request:
    """The settings, and the things that they name."""

    settings: ExtractSettings  # with `layers`, `top_k` and `max_length` fitted to the target
    files: list[DataFile]
    data_sha256: str
    store: Location
    pretrained: PretrainedTarget
    layers: list[int]
    devices: list[list[str]]  # for each worker, this process first
    inherited: set[str]  # the settings that `--append` took from the store
    serving_engines: list[str]

    @property
    def data_name(self) -> str:
        return ", ".join(self.settings.data)


def resolve_request(settings: ExtractSettings, files: list[DataFile]) -> Request:
    store = Location(settings.store)
    inherited = {}
    if settings.append:
        later = [stored_plan(part)[1] for part in list(layout.part_locations(store))[1:]]
        manifests = [layout.read_manifest(store).manifest, *filter(None, later)]
        inherited = _inherited_settings(settings, files, manifests)
        settings = settings.model_copy(update=inherited)
        files = _with_inherited_names(files, manifests)
    pretrained = PretrainedTarget(settings, settings.dtype, settings.engine)
    pretrained.require_loadable()
    pretrained.require_served()
    if pretrained.base_model:
        note(f"the target is the adapter {pretrained.name}, merged into {pretrained.base_model}")
    devices = []
    if not settings.plan_only:  # whose flags may name GPUs that only the later run will have
        devices = engine_devices(pretrained, settings.device, settings.workers, settings.gpus_per_worker)

    asked_layers = settings.layers
    if settings.like:
        asked_layers = sorted({*_layers_of_drafter(settings.like, pretrained), *(asked_layers or ())})
    layers = anchor_layers(asked_layers, pretrained.num_layers)
    fitted = {
        "layers": layers,
        "top_k": min(settings.top_k, pretrained.vocab_size),
        "max_length": min(settings.max_length, pretrained.max_positions or settings.max_length),
    }
    settings = settings.model_copy(update=fitted)
    require_usable_engine(settings, pretrained)
    return Request(
        settings=settings,
        files=files,
        data_sha256=joint_sha256(files),
        store=store,
        pretrained=pretrained,
        layers=layers,
        devices=devices,
        inherited=set(inherited),
        serving_engines=announce_serving_engines(pretrained),
    )


def announce_serving_engines(pretrained: PretrainedTarget) -> list[str]:
    """Tell the user which engines can serve a drafter for this target, from its config alone, and return them."""
    family = Family(pretrained.name, pretrained.config.model_type, architectures_of(pretrained.config_values))
    able = [
        RELEASES[engine] + (f" (only --drafter {kind})" if (kind := family.only_kind(engine)) else "")
        for engine in family.engines
    ]
    others = [release for engine, release in RELEASES.items() if engine not in family.engines]
    if not able:
        note(f"warning: no engine is known to serve a drafter for this target; checked {', '.join(others)}")
    else:
        rest = f"; not known to: {', '.join(others)}" if others else ""
        note(f"engines that serve a drafter for this target: {', '.join(able)}{rest}")
    return family.engines


def anchor_layers(asked: list[int] | None, num_layers: int) -> list[int]:
    """Check and sort the layers that were asked for, or choose the default ones."""
    last = num_layers - 2  # transformers and the engines give the very last layer's output only after the final norm
    if last < 0:
        raise DFlashError("the target has a single layer, and the last cannot be an anchor layer; give a deeper one")
    if asked is None:
        # Five layers, evenly spaced from 1 to L-3, as the published drafters have. A shallow target gets fewer.
        low, high = (1, num_layers - 3) if num_layers >= 4 else (0, last)
        steps = _DEFAULT_LAYER_COUNT - 1
        return sorted({round(low + step * (high - low) / steps) for step in range(_DEFAULT_LAYER_COUNT)})
    has_repeats = len(set(asked)) < len(asked)
    if not asked or has_repeats or not all(0 <= layer <= last for layer in asked):
        raise DFlashError(
            f"--layers {shown(asked)} does not fit a target of {num_layers} layers; "
            f"give different ids from 0 to {last} (the last layer cannot be used)"
        )
    return sorted(asked)


def _layers_of_drafter(drafter: str, pretrained: PretrainedTarget) -> list[int]:
    """Return the layers that the drafter of `--like` reads, and check that it is for a target of this shape."""
    with drafter_folder(drafter, lambda name: name in (RUN_FILE, CONFIG_FILE)) as folder:
        if (file := folder / RUN_FILE).is_file():
            try:
                run = unsealed(file.read_bytes())
                require_version(run["format_version"], RUN_VERSION, drafter)
                layers = run["drafter"]["layers"]
                hidden_size, vocab_size, depth = (run["target"][key] for key in ("width", "vocab_size", "num_layers"))
            except (ValueError, LookupError, TypeError):
                raise DFlashError(f"{file} is damaged or does not describe a run; give another --like") from None
        else:
            keys = published_keys(folder)  # which need not include the vocabulary size and the depth
            layers = keys["target_layer_ids"]
            hidden_size, vocab_size, depth = keys["hidden_size"], keys.get("vocab_size"), keys.get("num_target_layers")
    own_shape = (pretrained.text_config.hidden_size, pretrained.vocab_size, pretrained.num_layers)
    vocab_size = unless_padded(vocab_size, pretrained.vocab_size, len(pretrained.optional_tokenizer or ()))
    require_shape(f"--like {drafter}", (hidden_size, vocab_size, depth), pretrained.name, own_shape)
    require_storable_layers(f"--like {drafter}", layers, pretrained.num_layers)
    return layers


def stored_plan(part: Location) -> tuple[records.Record | None, Manifest | None]:
    """Return the record of a part's last finished step before the shards, and any copy of its manifest that is left."""
    record = intact_record(part, records.PLAN) or read_planned(part)
    content = record["manifest"].encode() if record else part.read(layout.NODE)
    return record, layout.parse_manifest(content, part) if content else None


def was_made_from(settings: ExtractSettings, files: list[DataFile], manifest: Manifest) -> bool:
    """Another sample of the same files, or all their records, is new data that can be appended."""
    if settings.append and settings.sample != manifest.settings.get("sample"):
        return False
    return is_same_data(files, manifest.data_sha256 or manifest.sources[0].sha256)


def _inherited_settings(settings: ExtractSettings, files: list[DataFile], manifests: list[Manifest]) -> dict[str, Any]:
    """Return the store's value of each setting that is not given.

    A file that the store knows is read as it last was. Any other gets the first part's settings, with the latest names
    of columns and roles. It gets no `--encoding`, by which a file in UTF-8 would be misread in silence.
    """
    not_given = set(ExtractSettings.model_fields) - settings.model_fields_set - {"sample"}
    if "codec" in settings.model_fields_set:  # or the store's --bits would replace it unnoticed
        not_given.discard("bits")
    last_read = {os.path.abspath(source.file): each for each in manifests for source in each.sources}
    readers = {file.name: last_read[path] for file in files if (path := os.path.abspath(file.name)) in last_read}
    begun = [each for each in manifests if was_made_from(settings, files, each)]  # by this very command
    if begun:
        readers = {files[0].name: begun[0]}

    values = manifests[0].settings | {"encoding": None}
    for manifest in manifests:
        values |= {name: manifest.settings[name] for name in _NAMING_SETTINGS if manifest.settings.get(name)}
    for name in filter(not_given.__contains__, PART_SETTINGS if readers else ()):
        first, *others = readers
        values[name] = readers[first].settings.get(name)
        if other := next((file for file in others if readers[file].settings.get(name) != values[name]), None):
            raise DFlashError(
                f"{first} and {other} were extracted with different {flag(name)}; append them apart, or give that flag"
            )
    inherited = {name: value for name, value in values.items() if name in not_given}

    def is_notable(name: str) -> bool:
        is_about_reading = name in (*_NAMING_SETTINGS, "encoding")
        return inherited.get(name) not in (None, None if is_about_reading else manifests[0].settings.get(name))

    if notable := [flag(name) for name in PART_SETTINGS if is_notable(name)]:
        note(f"reading the data with the store's {' and '.join(notable)}")
    return inherited


def _with_inherited_names(files: list[DataFile], manifests: list[Manifest]) -> list[DataFile]:
    """Give each `--data` that has no NAME the one that its files last had."""
    names: dict[str, str | None] = {}
    for manifest in manifests:
        given = defaultdict(set)
        for source in manifest.sources:
            given[os.path.abspath(source.file)].add(earlier_formats.given_name(manifest, source))
        names |= {path: each.pop() for path, each in given.items() if len(each) == 1}
    entries = {}
    for file in files:
        name = names.get(os.path.abspath(file.name))
        if name and file.entry and not file.entry.is_named and name != file.entry.name:
            entries[file.entry] = Entry(file.entry.path, name, is_named=True)
    return [replace(file, entry=entries[file.entry]) if file.entry in entries else file for file in files]
