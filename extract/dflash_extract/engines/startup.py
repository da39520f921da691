"""Starting the engine that `--engine` names, and checking it against a store that is resumed or appended to.

A store may have been begun on another device, or with other kernels. Most kernels differ only in their rounding, and
a change gets a note. FP8 activations change the states by more than that, so a store never mixes them with others.
"""

import torch

from dflash_extract.checkpoint.pretrained import PretrainedTarget
from dflash_extract.engines.placement import worker_devices
from dflash_extract.engines.runner import AS_PUBLISHED, EngineOptions, Runner
from dflash_extract.engines.transformers.runner import TransformersRunner
from dflash_extract.engines.vllm.arguments import checked_engine_args, vllm_version
from dflash_extract.engines.vllm.runner import VllmRunner
from dflash_extract.settings import ExtractSettings
from dflash_shared.errors import DFlashError
from dflash_shared.storage.location import Location
from dflash_shared.store.layout import PLANNED, Manifest
from dflash_shared.store.part import Part
from dflash_shared.terminal import note

_PROBE_TOKENS = 64
# The relative error that rounding can explain. In 16 bits, it reaches 0.1 through 64 layers.
_FLOAT32_TOLERANCE = 0.02
_HALF_TOLERANCE = 0.2


def require_usable_engine(settings: ExtractSettings, pretrained: PretrainedTarget) -> None:
    """Refuse what the engine cannot do, before any data is read."""
    require_engine_args(settings.engine, settings.engine_args)
    if settings.engine != "vllm":
        return
    if not settings.pack:
        raise DFlashError("--no-pack is for --engine transformers, since vLLM always packs; leave it out")
    # transformers picks LongRoPE's rotation by a document's length, and vLLM by the longest that it is to accept.
    if pretrained.rope_switch and settings.max_length >= pretrained.rope_switch:
        raise DFlashError(
            f"vLLM would give even short documents the long RoPE of --model {pretrained.settings.model}; "
            f"lower --max-length to {pretrained.rope_switch - 1}, or use --engine transformers"
        )
    if not settings.dry_run and not settings.plan_only:  # those may run on a machine without vLLM
        vllm_version()


def require_engine_args(engine: str, engine_args: dict[str, object] | None) -> None:
    if engine_args and engine != "vllm":
        raise DFlashError("--engine-args are for vLLM; add --engine vllm, or leave them out")
    checked_engine_args(engine_args)


def engine_devices(
    pretrained: PretrainedTarget, device: str, workers: int | None, gpus_per_worker: int | None
) -> list[list[str]]:
    """`worker_devices` for this target and its engine."""
    in_vllm = pretrained.engine == "vllm"
    return worker_devices(device, pretrained.weight_bytes, workers, gpus_per_worker, in_vllm=in_vllm)


def open_target(
    pretrained: PretrainedTarget, layers: list[int], devices: list[str], settings: ExtractSettings
) -> Runner:
    # vLLM sets memory aside for a full batch, so its batches are kept to the size of a shard.
    batch_tokens = settings.batch_tokens and min(settings.batch_tokens, settings.shard_tokens)
    options = EngineOptions(settings.max_length, batch_tokens, settings.compile, settings.engine_args, settings.pack)
    runner_class = VllmRunner if pretrained.engine == "vllm" else TransformersRunner
    return runner_class(pretrained, layers, devices, options)


def require_same_rounding(target: Runner, manifest: Manifest, place: Location) -> None:
    if manifest.kernels.get("fp8") == AS_PUBLISHED != target.kernels.get("fp8"):
        raise DFlashError(
            f"{place} was begun with FP8 activations, which transformers does not give; "
            "extract the rest into a new --store with --engine vllm"
        )


def note_other_kernels(target: Runner, manifest: Manifest, place: Location) -> None:
    for name, recorded in manifest.kernels.items():
        if target.kernels.get(name) != recorded:
            note(f"{place} records {name} as {recorded}; resuming with {target.kernels.get(name)}")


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
    if error > 1.5 * error_of(codec.encode(fresh)) + (_FLOAT32_TOLERANCE if is_precise else _HALF_TOLERANCE):
        raise DFlashError(
            f"{part.location} holds states that are {error:.0%} away from those of --model, so other weights made it; "
            "extract it anew, or use another --store"
        )
