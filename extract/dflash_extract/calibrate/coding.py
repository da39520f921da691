"""Decides how a part of a store encodes its hidden states: the codec that the flags name, and that codec's tables."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from dflash_extract.calibrate.fitting import fit_codec, fit_principal
from dflash_extract.calibrate.sample import Sample, StateSource, Statistics, measure_states
from dflash_shared.devices import is_out_of_memory
from dflash_shared.errors import DFlashError
from dflash_shared.storage.location import Location
from dflash_shared.store import codecs, principal, records
from dflash_shared.store.layout import Manifest
from dflash_shared.store.part import Part
from dflash_shared.terminal import note

NEW_CODECS = ("bf16", "int8", "int4", "int2")  # `joint` is only for the stores that have its tables

_LEAST_GAIN_DB = 0.5  # that is worth more tables, which take 460 MB for a 27B target


@dataclass(frozen=True)
class Coding:
    """What `--codec` or `--bits` means for a store: the codec of its training split, and that codec's sizes."""

    codec_id: str
    bits: float | None = None  # the value of `--bits`, if that chose it
    joint_components: int = 0  # the columns of the codec's basis, if it has one
    principal_bytes: int = 0  # a token's, with `--bits`

    @classmethod
    def for_new_store(cls, codec_name: str | None, bits: float | None, layers: int, hidden_size: int) -> Self:
        """`bits` takes the place of the codec, if it is given."""
        if bits is None:
            if codec_name not in NEW_CODECS:
                raise DFlashError(f"--codec {codec_name} cannot be used for a new store; give --bits 1.5 instead")
            return cls(codecs.ID_BY_NAME[codec_name])
        token_bytes = principal.token_bytes(bits, layers, hidden_size)
        if token_bytes < principal.MIN_TOKEN_BYTES:
            raise DFlashError(
                f"--bits {bits:g} leaves a token's {layers * hidden_size} values "
                f"under {principal.MIN_TOKEN_BYTES} bytes; "
                "raise it, or store more --layers"
            )
        return cls(codecs.PRINCIPAL, bits, principal.most_components(layers, hidden_size), token_bytes)

    @classmethod
    def of(cls, manifest: Manifest) -> Self:
        codec_id = manifest.splits["train"].codec
        codecs.require_known(codec_id)
        return cls(codec_id, manifest.settings.get("bits"), manifest.joint_components, manifest.principal_bytes)

    @property
    def name(self) -> str:
        return codecs.name_of(self.codec_id)

    @property
    def label(self) -> str:
        return f"--bits {self.bits:g}" if self.bits else self.name

    def codec_of(self, split: str) -> str:
        """A served drafter sees exact states, so it is validated on them."""
        return self.codec_id if split == "train" else codecs.EXACT

    def applied_to(self, manifest: Manifest) -> Manifest:
        """Return the manifest with this coding in the place of its own."""
        settings = manifest.settings | ({"bits": self.bits} if self.bits else {"codec": self.name})
        settings.pop("codec" if self.bits else "bits", None)
        splits = {name: old.model_copy(update={"codec": self.codec_of(name)}) for name, old in manifest.splits.items()}
        sizes = {"joint_components": self.joint_components, "principal_bytes": self.principal_bytes}
        return manifest.model_copy(update={"settings": settings, "splits": splits, **sizes})


def measure(manifest: Manifest, sample: Sample, source: StateSource) -> Statistics:
    """Measure the sample's states, as the manifest's codec needs."""
    return measure_states(sample.measured(source), with_covariance=bool(manifest.principal_bytes))


def fit(manifest: Manifest, statistics: Statistics, device: torch.device) -> codecs.Codec:
    """Fit the manifest's codec. PCA would take minutes on a CPU, so it runs on `device` if that is a GPU."""
    codec_id = manifest.splits["train"].codec
    if codec_id != codecs.PRINCIPAL:
        return fit_codec(codec_id, statistics.mean, statistics.std)
    if device.type == "cuda":
        try:
            return fit_principal(statistics, manifest.principal_bytes, device)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        note("the device has no room to fit the codec; fitting it on the CPU, which is slower")
    return fit_principal(statistics, manifest.principal_bytes, torch.device("cpu"))


def stored_tables(codec: codecs.Codec) -> dict[str, Tensor]:
    """Return a codec's tables by the names of their arrays."""
    return {f"codec/{name}": table for name, table in codec.tables.items()}


def appended_tables(
    manifest: Manifest, sample: Sample, source: StateSource, previous: Part, part: Location, device: torch.device
) -> dict[str, Tensor]:
    """Fit principal components to an appended part, or return no tables if those before it do about as well.

    Text of another kind lies outside the earlier components. The two are compared on documents that neither has seen.
    """
    split = manifest.splits["train"]
    if split.codec != codecs.PRINCIPAL or not split.documents or len(sample.documents) < 2:
        return {}
    has_own_tables = records.committed(part) and part.read(records.CODEC_GROUP)  # a repair must not choose anew
    if not has_own_tables:
        held_out, others = sample.hold_out(one_in=8)
        earlier = previous.codec("train", manifest.layers)
        own = fit(manifest, measure(manifest, others, source), device)
        errors = []  # each token's, in standardised channels
        for piece in held_out.measured(source):
            states = piece[1:].float()
            decoded = torch.stack([codec.decode(codec.encode(states)) for codec in (earlier, own)])
            errors.append(((decoded - states) / own.tables["scale"].to(states.device)).flatten(2).norm(dim=2).cpu())
        del own  # before another set of tables is fitted
        share = 0.9 if manifest.has_images else 0.5  # images are a fifth of the tokens, which a median would miss
        earlier_error, own_error = torch.cat(errors, dim=1).quantile(share, dim=1, interpolation="lower")
        gain = 20 * float((earlier_error / own_error).log10())
        if not gain > _LEAST_GAIN_DB:
            return {}
        note(f"{part} gets codec tables of its own, which decode its data {gain:.1f} dB better")
    return stored_tables(fit(manifest, measure(manifest, sample, source), device))
