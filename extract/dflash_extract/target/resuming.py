"""Going on with a store that may have been begun on another device, or with other kernels.

Most kernels differ only in their rounding, and a change gets a note. FP8 activations change the states by more than
that, so a store is made wholly with them or wholly without.
"""

from dflash_extract.settings import ExtractSettings
from dflash_extract.target.forward import Tuning
from dflash_extract.target.fp8 import runs_as_published
from dflash_extract.target.runner import Runner
from dflash_shared.errors import DFlashError
from dflash_shared.storage.location import Location
from dflash_shared.store.layout import Manifest
from dflash_shared.terminal import note


def tuning_for(settings: ExtractSettings, manifest: Manifest | None) -> Tuning:
    """The tuning that the flags ask for and the store allows. A new store has no manifest."""
    allows_fp8 = manifest is None or runs_as_published(manifest.kernels)
    return Tuning(pack=settings.pack, compile=settings.compile, fp8=allows_fp8)


def require_same_rounding(target: Runner, manifest: Manifest, place: Location) -> None:
    if runs_as_published(manifest.kernels) and not runs_as_published(target.kernels):
        why_dequantised = target.remarks[0]
        raise DFlashError(
            f"{place} was begun in FP8, but here {why_dequantised}; go on where it was begun, or use a new --store"
        )


def note_other_kernels(target: Runner, manifest: Manifest, place: Location) -> None:
    for name, recorded in manifest.kernels.items():
        if target.kernels.get(name) != recorded:
            note(f"{place} records {name} as {recorded}; going on with {target.kernels.get(name)}")
