"""Starts the engine that `--engine` names on a worker's devices, and checks it against the store that it extends.

A store may have been begun on another device, or with other kernels. Most kernels differ only in their rounding, and
a change gets a note. FP8 activations change the states by more than that, so a store never mixes them with others.
"""

import math
import os

import torch

from dflash_extract.checkpoint.pretrained import PretrainedTarget
from dflash_extract.engines.runner import AS_PUBLISHED, Runner, relative_errors
from dflash_extract.engines.transformers.runner import TransformersRunner
from dflash_extract.engines.vllm.runner import VllmRunner, checked_engine_args, vllm_version
from dflash_extract.settings import ExtractSettings
from dflash_shared.devices import pick_device
from dflash_shared.errors import DFlashError
from dflash_shared.processes import launched_rank, require_one_launcher
from dflash_shared.storage.location import Location
from dflash_shared.store import lookup
from dflash_shared.store.layout import PLANNED, Manifest
from dflash_shared.store.part import Part
from dflash_shared.terminal import note

# Of a GPU's memory; the rest is for activations. vLLM also needs a KV cache, and shares the first GPU with the worker.
_WEIGHT_SHARE = {"transformers": 0.8, "vllm": 0.65}


def require_usable_engine(settings: ExtractSettings, pretrained: PretrainedTarget) -> None:
    """Refuse what the engine cannot do, before any data is read."""
    checked_engine_args(settings.engine, settings.engine_args)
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


def engine_devices(
    pretrained: PretrainedTarget, device: str, workers: int | None, gpus_per_worker: int | None
) -> list[list[str]]:
    """List the devices of this process, and then those of each worker that it starts. Under torchrun it starts none."""
    require_one_launcher(workers)
    if device not in ("auto", "cuda") or not torch.cuda.is_available():
        if gpus_per_worker and gpus_per_worker > 1:
            raise DFlashError("--gpus-per-worker needs several visible GPUs and --device auto; leave it out")
        return [[str(pick_device(device))]] * (workers or 1)

    visible = torch.cuda.device_count()
    if gpus_per_worker is None:
        room = _WEIGHT_SHARE[pretrained.engine] * torch.cuda.get_device_properties(0).total_memory
        needed = math.ceil(pretrained.weight_bytes() / room)
        if pretrained.engine == "vllm":  # a power of two divides the target's attention heads
            needed = 2 ** math.ceil(math.log2(needed))
        gpus_per_worker = min(needed, visible)  # a tight fit is worth a try when there are no more GPUs

    _, world_size = launched_rank()
    first = int(os.environ.get("LOCAL_RANK", 0)) if world_size > 1 else 0
    count = first + 1 if world_size > 1 else workers or max(1, visible // gpus_per_worker)
    if count * gpus_per_worker > visible:
        raise DFlashError(
            f"{count} workers with {gpus_per_worker} GPUs each need more than the {visible} that are visible; "
            "use fewer workers or a lower --gpus-per-worker"
        )
    names = [f"cuda:{index}" for index in range(visible)]
    return [names[worker * gpus_per_worker : (worker + 1) * gpus_per_worker] for worker in range(first, count)]


def open_target(
    pretrained: PretrainedTarget, layers: list[int], devices: list[str], settings: ExtractSettings
) -> Runner:
    runner_class = VllmRunner if pretrained.engine == "vllm" else TransformersRunner
    return runner_class(pretrained, layers, devices, settings)


def compare_kernels(target: Runner, manifest: Manifest, place: Location) -> None:
    if manifest.kernels.get("fp8") == AS_PUBLISHED != target.kernels.get("fp8"):
        raise DFlashError(
            f"{place} was begun with FP8 activations, which transformers does not give; "
            "extract the rest into a new --store with --engine vllm"
        )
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
    shortest = int(part.index(split)["length"].argmin())
    arrays = part.document(split, [*PLANNED, *names], shortest)
    tokens = arrays["tokens"].long()
    if target.rope_switch and len(tokens) > target.rope_switch:  # its start alone would be rotated differently
        return
    codec = part.codec(split, manifest.layers)
    first_image = lookup.answers_of(part.images(split), shortest)["begin"].min(initial=64)
    length = min(int(first_image), max_length)  # vLLM takes no longer document
    if not length:
        return
    fresh = target.forward([tokens[:length]]).hidden.float().cpu()
    error = relative_errors(codec.decode([arrays[name][:length] for name in names]), fresh).median().item()
    codec_error = relative_errors(codec.decode(codec.encode(fresh)), fresh).median().item()
    is_float32 = manifest.target.dtype == "float32" and target.dtype == torch.float32
    is_precise = is_float32 and AS_PUBLISHED not in target.kernels.values()
    rounding_error = 0.02 if is_precise else 0.2  # in 16 bits, it reaches 0.1 through 64 layers
    if error > 1.5 * codec_error + rounding_error:
        raise DFlashError(
            f"{part.location} holds states that are {error:.0%} away from those of --model, so other weights made it; "
            "extract it anew, or use another --store"
        )
