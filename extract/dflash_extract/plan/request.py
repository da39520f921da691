"""What `dflash-extract run` was asked for, with its defaults filled in from the target and the store."""

from dataclasses import dataclass

from dflash_extract.inputs.sources import DataFile, joint_sha256
from dflash_extract.plan.layers import anchor_layers, layers_like
from dflash_extract.settings import ExtractSettings
from dflash_extract.target.engines import engine_devices, require_usable_engine
from dflash_extract.target.pretrained import PretrainedTarget
from dflash_shared.storage.location import Location
from dflash_shared.store import layout

# These settings say how to read one file, so `--append` does not take them over from the store.
FILE_SETTINGS = ("columns", "roles", "encoding", "source_column", "sample")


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
        settings = _with_settings_of_store(settings, store)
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


def _with_settings_of_store(settings: ExtractSettings, store: Location) -> ExtractSettings:
    """Take each setting that the user did not give from the store that is being appended to."""
    manifest = layout.read_manifest(store).manifest
    not_given = set(ExtractSettings.model_fields) - settings.model_fields_set - set(FILE_SETTINGS)
    if "codec" in settings.model_fields_set:  # or the store's --bits would replace it unnoticed
        not_given.discard("bits")
    inherited = {name: value for name, value in manifest.settings.items() if name in not_given}
    return settings.model_copy(update=inherited)
