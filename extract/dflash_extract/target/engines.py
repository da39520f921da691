"""Choosing between the engines that can run the target, as `--engine` says."""

from dflash_extract.settings import ExtractSettings
from dflash_extract.target.forward import Target, Tuning
from dflash_extract.target.placement import worker_devices
from dflash_extract.target.pretrained import PretrainedTarget
from dflash_extract.target.runner import Runner
from dflash_extract.target.vllm_engine import arguments
from dflash_extract.target.vllm_engine.target import VllmTarget
from dflash_shared.errors import DFlashError


def require_usable_engine(settings: ExtractSettings, pretrained: PretrainedTarget) -> None:
    """Refuse what the engine cannot do, before any data is read."""
    require_engine_args(settings.engine, settings.engine_args)
    if settings.engine != "vllm":
        return
    if not settings.pack:
        raise DFlashError("--no-pack is for --engine transformers, since vLLM always packs; leave it out")
    arguments.require_same_rope(pretrained, settings.max_length)
    if not settings.dry_run and not settings.plan_only:  # those may run on a machine without vLLM
        arguments.vllm_version()


def require_engine_args(engine: str, engine_args: dict[str, object] | None) -> None:
    if engine_args and engine != "vllm":
        raise DFlashError("--engine-args are for vLLM; add --engine vllm, or leave them out")
    arguments.users_arguments(engine_args)


def engine_devices(
    pretrained: PretrainedTarget, device: str, workers: int | None, gpus_per_worker: int | None
) -> list[list[str]]:
    """See `worker_devices`. vLLM keeps quantised weights as they are, and splits each layer evenly."""
    if pretrained.engine == "vllm":
        return worker_devices(device, pretrained.packed_weight_bytes, workers, gpus_per_worker, in_vllm=True)
    return worker_devices(device, pretrained.weight_bytes, workers, gpus_per_worker)


def open_target(
    pretrained: PretrainedTarget, layers: list[int], devices: list[str], settings: ExtractSettings
) -> Runner:
    if pretrained.engine == "vllm":
        # The engine sets memory aside for a whole batch, so its batches are kept to the size of a shard.
        batch_tokens = settings.batch_tokens and min(settings.batch_tokens, settings.shard_tokens)
        options = arguments.EngineOptions(settings.max_length, batch_tokens, settings.compile, settings.engine_args)
        return VllmTarget(pretrained, layers, devices, options)
    return Target(pretrained, layers, devices, Tuning(pack=settings.pack, compile=settings.compile))
