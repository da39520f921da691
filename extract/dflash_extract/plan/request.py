"""What `dflash-extract run` was asked for, with its defaults filled in from the target and the store."""

import os
from dataclasses import dataclass, replace

from dflash_extract.inputs.naming import Entry
from dflash_extract.inputs.sources import DataFile, is_same_data, joint_sha256
from dflash_extract.plan.layers import anchor_layers, layers_like
from dflash_extract.settings import ExtractSettings
from dflash_extract.store.damage import intact_manifest
from dflash_extract.target.engines import engine_devices, require_usable_engine
from dflash_extract.target.pretrained import PretrainedTarget
from dflash_shared.settings import flag
from dflash_shared.storage.location import Location
from dflash_shared.store import layout
from dflash_shared.store.layout import Manifest
from dflash_shared.terminal import note

# These say how a file is read, so `--append` takes them from the part that read the most similar files.
READING_SETTINGS = ("columns", "roles", "encoding", "source_column")


@dataclass(frozen=True)
class Request:
    """The settings, and the things that they name. Resolving them loads no weights and writes nothing."""

    settings: ExtractSettings  # with `layers`, `top_k` and `max_length` fitted to the target
    files: list[DataFile]
    data_sha256: str
    store: Location
    pretrained: PretrainedTarget
    layers: list[int]
    devices: list[list[str]]  # for each worker, this process first

    @property
    def data_name(self) -> str:
        return ", ".join(self.settings.data)


def resolve_request(settings: ExtractSettings, files: list[DataFile]) -> Request:
    store = Location(settings.store)
    if settings.append:
        settings, files = _as_the_store_was_made(settings, files, store)
    pretrained = PretrainedTarget(settings, settings.dtype, settings.engine)
    pretrained.require_loadable()
    pretrained.require_served()
    devices = []
    if not settings.plan_only:  # whose flags may name GPUs that only the later run will have
        devices = engine_devices(pretrained, settings.device, settings.workers, settings.gpus_per_worker)

    asked_layers = settings.layers
    if settings.like:
        asked_layers = layers_like(settings.like, asked_layers, pretrained)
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
    )


def was_made_from(settings: ExtractSettings, files: list[DataFile], manifest: Manifest) -> bool:
    """Another sample of the same files, or all their rows, is new data that can be appended."""
    if settings.append and settings.sample != manifest.settings.get("sample"):
        return False
    return is_same_data(files, manifest.data_sha256 or manifest.sources[0].sha256)


def _as_the_store_was_made(
    settings: ExtractSettings, files: list[DataFile], store: Location
) -> tuple[ExtractSettings, list[DataFile]]:
    """Take each setting that is not given, and the name of each `--data` that has none, from the store."""
    later = map(intact_manifest, list(layout.part_locations(store))[1:])
    manifests = [layout.read_manifest(store).manifest, *filter(None, later)]
    paths = {os.path.abspath(file.name) for file in files}

    def has_a_file(manifest: Manifest) -> bool:
        return any(os.path.abspath(source.file) in paths for source in manifest.sources)

    # The part that this very command began, or else the latest that read one of these files, or else the latest.
    model = max(reversed(manifests), key=lambda each: (was_made_from(settings, files, each), has_a_file(each)))
    values = manifests[0].settings | {name: model.settings.get(name) for name in READING_SETTINGS}
    if not has_a_file(model) and not was_made_from(settings, files, model):
        values["encoding"] = None  # another file in UTF-8 would be misread in silence
    not_given = set(ExtractSettings.model_fields) - settings.model_fields_set - {"sample"}
    if "codec" in settings.model_fields_set:  # or the store's --bits would replace it unnoticed
        not_given.discard("bits")
    inherited = {name: value for name, value in values.items() if name in not_given}
    reading = [flag(name) for name in READING_SETTINGS if inherited.get(name)]
    if reading:
        note(f"reading the data with the store's {' and '.join(reading)}")

    given_names = {os.path.abspath(source.file): source.given_name for source in model.sources}
    entries = {}
    for file in files:
        name = given_names.get(os.path.abspath(file.name))
        if name and file.entry and not file.entry.is_named:
            entries[file.entry] = Entry(file.entry.path, name, is_named=True)
    files = [replace(file, entry=entries[file.entry]) if file.entry in entries else file for file in files]
    return settings.model_copy(update=inherited), files
