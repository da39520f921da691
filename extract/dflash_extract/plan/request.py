"""What `dflash-extract run` was asked for, resolved against the target and against the store so far."""

from datetime import date
from functools import cached_property

from dflash_extract.inputs.sources import DataFile, joint_sha256
from dflash_extract.plan.like import layers_like
from dflash_extract.plan.plan import anchor_layers
from dflash_extract.settings import ExtractSettings
from dflash_extract.store.damage import whole_record
from dflash_extract.target import fp8
from dflash_extract.target.forward import Target, Tuning
from dflash_extract.target.placement import worker_devices
from dflash_extract.target.pretrained import PretrainedTarget
from dflash_shared.errors import DFlashError
from dflash_shared.settings import require_same
from dflash_shared.storage.lease import is_empty
from dflash_shared.storage.location import Location
from dflash_shared.store import codecs, layout, records
from dflash_shared.store.part import Part
from dflash_shared.terminal import note

_OWN_TO_A_FILE = ("columns", "roles", "encoding")
_OWN_TO_A_PART = ("max_length", "val_fraction", "chat_template_kwargs", *_OWN_TO_A_FILE)


def tuning_for(settings: ExtractSettings, made: layout.Manifest | None) -> Tuning:
    """made: the store's manifest, if it has one. FP8 activations change the states, so a store keeps to one way."""
    keeps_fp8 = made is None or made.kernels.get("fp8") == fp8.AS_PUBLISHED
    return Tuning(pack=settings.pack, compile=settings.compile, fp8=keeps_fp8)


def require_same_rounding(target: Target, made: layout.Manifest, place: Location) -> None:
    if made.kernels.get("fp8") == fp8.AS_PUBLISHED and target.kernels.get("fp8") != fp8.AS_PUBLISHED:
        raise DFlashError(
            f"{place} was begun in FP8, but here {target.remarks[0]}; go on where it was begun, or use a new --store"
        )


def note_other_kernels(target: Target, made: layout.Manifest, place: Location) -> None:
    for name, kernel in made.kernels.items():
        if target.kernels.get(name) != kernel:
            note(f"{place} records {name} as {kernel}; going on with {target.kernels.get(name)}")


class Request:
    """Reads the store and writes nothing."""

    def __init__(self, settings: ExtractSettings, files: list[DataFile]) -> None:
        self.files, self.data_name = files, ", ".join(settings.data)
        self.store = Location(settings.store)
        if settings.append:
            made_with = layout.read_manifest(self.store)[0].settings
            unset = set(made_with) & set(ExtractSettings.model_fields) - {*settings.model_fields_set, *_OWN_TO_A_FILE}
            settings = settings.model_copy(update={name: made_with[name] for name in unset})
        self.pretrained = pretrained = PretrainedTarget(settings, settings.dtype)
        pretrained.require_loadable()
        self.devices = worker_devices(
            settings.device, pretrained.weight_bytes, settings.workers, settings.gpus_per_worker
        )
        asked = layers_like(settings.like, settings.layers, pretrained) if settings.like else settings.layers
        self.layers = anchor_layers(asked, pretrained.num_layers)
        resolved = {
            "layers": self.layers,
            "top_k": min(settings.top_k, pretrained.vocab_size),
            "max_length": min(settings.max_length, pretrained.max_positions or settings.max_length),
        }
        self.settings = settings.model_copy(update=resolved)
        self.data_sha256 = joint_sha256(files)
        self.find_part()

    @cached_property
    def target(self) -> Target:
        """Loaded on first use, after every check that needs no weights."""
        made = self.earlier[0].manifest if self.earlier else self.begun
        target = Target(self.pretrained, self.layers, self.devices[0], tuning_for(self.settings, made))
        for remark in target.remarks:
            note(remark)
        if made:
            require_same_rounding(target, made, self.store)
        if self.begun:
            note_other_kernels(target, self.begun, self.part)
        return target

    def joint_components(self, codec: str) -> int:
        """An appended part has the store's, which may have had more layers when they were fitted."""
        if self.earlier:
            return self.earlier[0].manifest.joint_components
        width = self.pretrained.text_config.hidden_size
        return codecs.joint_components(codecs.ID_BY_NAME[codec], len(self.layers), width)

    def find_part(self) -> None:
        """Set `part`, which is vacant or was begun by this very request, and the finished parts before it."""
        self.earlier: list[Part] = []
        for part in layout.part_locations(self.store):
            self.part, self.begun = part, self._manifest(part)
            if self.begun is None or self.data_sha256 == (self.begun.data_sha256 or self.begun.sources[0].sha256):
                if self.begun and self.begun.template_date:
                    self.pretrained.today = date.fromisoformat(self.begun.template_date)
                return self._require_same(self.begun, ())
            self._require_same(self.begun, _OWN_TO_A_PART)
            if not self.settings.append:
                raise DFlashError(
                    f"{self.store} was made from other data than {self.data_name} holds; "
                    "repeat its --data, add this with --append, or choose another --store"
                )
            if not records.read_record(self.part, records.COMPLETE):
                raise DFlashError(
                    f"{self.part} is unfinished; finish it with --data {self.begun.sources[0].file} before appending"
                    + (", or delete it and any later part" if self.earlier else "")
                )
            self.earlier.append(Part(self.part, self.earlier[0] if self.earlier else None))
        self.part, self.begun = layout.part_location(self.store, len(self.earlier)), None

    def _manifest(self, part: Location) -> layout.Manifest | None:
        """None if the part is vacant, or if neither copy of its manifest is left."""
        if plan := whole_record(part, records.PLAN):
            return layout.parse_manifest(plan["manifest"].encode(), part)
        if content := part.read(layout.NODE):
            return layout.parse_manifest(content, part)
        if part.read(records.record_key(records.PLAN)):
            return None
        if not is_empty(part):
            raise DFlashError(f"{part} exists and is not a store; choose a new or empty folder as --store")
        return None

    def _require_same(self, manifest: layout.Manifest | None, free: tuple[str, ...]) -> None:
        if manifest is None:
            return
        asked = {name: value for name, value in self.settings.result_settings().items() if name not in free}
        self.pretrained.require_target_of(manifest, self.store)
        require_same(manifest.settings, asked, self.store, "--store")
        if manifest.chat_template != self.pretrained.template:
            raise DFlashError(f"{self.store} was made with another chat template; repeat it or choose another --store")
