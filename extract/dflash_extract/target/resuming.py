"""Going on with a store that may have been begun on another device, or with other kernels.

Most kernels differ only in their rounding, and a change gets a note. FP8 activations change the states by more than
that, so a store is made wholly with them or wholly without.
"""

from dflash_extract.target.runner import AS_PUBLISHED, Runner
from dflash_shared.errors import DFlashError
from dflash_shared.storage.location import Location
from dflash_shared.store.layout import Manifest
from dflash_shared.terminal import note


def require_same_rounding(target: Runner, manifest: Manifest, place: Location) -> None:
    if manifest.kernels.get("fp8") == AS_PUBLISHED != target.kernels.get("fp8"):
        raise DFlashError(
            f"{place} was begun with FP8 activations, which transformers does not give; "
            "extract the rest into a new --store with --engine vllm"
        )


def note_other_kernels(target: Runner, manifest: Manifest, place: Location) -> None:
    for name, recorded in manifest.kernels.items():
        if target.kernels.get(name) != recorded:
            note(f"{place} records {name} as {recorded}; going on with {target.kernels.get(name)}")
