"""Going on with a store that may have been begun on another device, or with other kernels.

Most kernels differ only in their rounding, and a change gets a note. FP8 activations change the states by more than
that, so a store is made wholly with them or wholly without.
"""

import torch

from dflash_extract.target.runner import AS_PUBLISHED, Runner
from dflash_shared.errors import DFlashError
from dflash_shared.storage.location import Location
from dflash_shared.store.layout import PLANNED, Manifest
from dflash_shared.store.part import Part
from dflash_shared.terminal import note

_PROBE_TOKENS = 64
# What rounding can account for, as a share of a state's length. In 16 bits, it reaches 0.1 through 64 layers.
_FLOAT32_SLACK = 0.02
_HALF_SLACK = 0.2


def require_same_rounding(target: Runner, manifest: Manifest, place: Location) -> None:
    if manifest.kernels.get("fp8") == AS_PUBLISHED != target.kernels.get("fp8"):
        raise DFlashError(
            f"{place} was begun with FP8 activations, which transformers does not give; "
            "extract the rest into a new --store with --engine vllm"
        )


@torch.inference_mode()
def require_same_states(target: Runner, part: Part, max_length: int) -> None:
    """Compute the start of a finished part's shortest document again, before more is appended to it.

    A fingerprint samples the weights, and a store that was made from a folder with two sets may record the wrong one.
    """
    manifest = part.manifest
    split = "val" if manifest.splits["val"].documents else "train"  # the first has exact states
    names = manifest.state_arrays(split, manifest.layers)
    arrays = part.document(split, [*PLANNED, *names], int(part.index(split)["length"].argmin()))
    tokens = arrays["tokens"].long()
    if target.rope_switch and len(tokens) > target.rope_switch:  # its start alone would be rotated differently
        return
    codec = part.codec(split, manifest.layers)
    length = min(_PROBE_TOKENS, max_length)  # vLLM takes no longer document
    fresh = target.forward([tokens[:length]]).hidden.float().cpu()

    def error_of(encoded: list[torch.Tensor]) -> float:
        return ((codec.decode(encoded) - fresh).norm(dim=-1) / fresh.norm(dim=-1)).median().item()

    error = error_of([arrays[name][:length] for name in names])
    is_float32 = manifest.target.dtype == "float32" and target.dtype == torch.float32
    is_precise = is_float32 and AS_PUBLISHED not in target.kernels.values()
    if error > 1.5 * error_of(codec.encode(fresh)) + (_FLOAT32_SLACK if is_precise else _HALF_SLACK):
        raise DFlashError(
            f"{part.location} holds states that are {error:.0%} away from those of --model, so other weights made it; "
            "extract it anew, or use another --store"
        )


def note_other_kernels(target: Runner, manifest: Manifest, place: Location) -> None:
    for name, recorded in manifest.kernels.items():
        if target.kernels.get(name) != recorded:
            note(f"{place} records {name} as {recorded}; going on with {target.kernels.get(name)}")
