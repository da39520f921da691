"""What `--codec` or `--bits` means for a store: the codec of its training split, and the size of its rows."""

from dataclasses import dataclass
from typing import Any, Self

from dflash_shared.errors import DFlashError
from dflash_shared.store import codecs, principal
from dflash_shared.store.layout import Manifest


@dataclass(frozen=True)
class Coding:
    codec_id: str
    bits: float | None = None  # the value of `--bits`, if that chose it
    joint_components: int = 0  # the columns of the codec's basis, if it has one
    principal_bytes: int = 0  # a token's, with `--bits`

    @classmethod
    def for_new_store(cls, codec_name: str | None, bits: float | None, layers: int, width: int) -> Self:
        """`bits` takes the place of the codec, if it is given."""
        if bits is None:
            assert codec_name is not None
            codec_id = codecs.ID_BY_NAME[codec_name]
            return cls(codec_id, joint_components=codecs.joint_components(codec_id, layers, width))
        row_bytes = principal.row_bytes(bits, layers, width)
        if row_bytes < principal.SMALLEST_ROW:
            raise DFlashError(
                f"--bits {bits:g} leaves a token's {layers * width} values under {principal.SMALLEST_ROW} bytes; "
                "raise it, or store more --layers"
            )
        return cls(codecs.PRINCIPAL, bits, principal.most_components(layers, width), row_bytes)

    @classmethod
    def of(cls, manifest: Manifest) -> Self:
        codec_id = manifest.splits["train"].codec
        codecs.require_known(codec_id)
        return cls(codec_id, manifest.settings.get("bits"), manifest.joint_components, manifest.principal_bytes)

    @property
    def name(self) -> str:
        return codecs.name_of(self.codec_id)

    @property
    def flag(self) -> str:
        """The flag that chooses it, with its value."""
        return f"--bits {self.bits:g}" if self.bits else f"--codec {self.name}"

    @property
    def nominal_bits(self) -> float:
        """Its bits a value without the gains, whatever the target."""
        return self.bits or codecs.nominal_bits(self.codec_id)

    def laid_over(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Return a manifest's settings with this coding in the place of theirs."""
        if self.bits:
            return {name: value for name, value in settings.items() if name != "codec"} | {"bits": self.bits}
        return {name: value for name, value in settings.items() if name != "bits"} | {"codec": self.name}

    def codec_of(self, split: str) -> str:
        """A served drafter sees exact states, so it is validated on them."""
        return self.codec_id if split == "train" else codecs.EXACT

    def manifest_fields(self) -> dict[str, Any]:
        return {"joint_components": self.joint_components, "principal_bytes": self.principal_bytes}

    def state_bytes(self, split: str, layers: int, width: int) -> int:
        """Return the bytes of one token's states, before any compression."""
        codec_id = self.codec_of(split)
        if codec_id == codecs.PRINCIPAL:
            return self.principal_bytes
        if codec_id == codecs.EXACT:
            return 2 * layers * width
        columns, _ = codecs.stored_row(codec_id, width)
        return layers * columns + codecs.joint_columns(self.joint_components)
