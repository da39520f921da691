"""Loading the target's weights into a transformers model, on one device or spread over several GPUs.

Quantised weights are dequantised, which takes more memory but needs no kernel from the Hub. The exception is an FP8
checkpoint during extraction, which runs as it is where `fp8` supports the device.
"""

import gc
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from dflash_extract.target import fp8
from dflash_extract.target.hub_kernels import fetching_refused
from dflash_extract.target.model_classes import text_model_of
from dflash_extract.target.pretrained import PretrainedTarget
from dflash_extract.target.quantised import dequantising_options, require_scales_used
from dflash_shared.errors import DFlashError, reason


@dataclass(frozen=True)
class LoadedModel:
    """A model, and what became of its quantised weights if it had any."""

    model: Any
    kernels: dict[str, str] = field(default_factory=dict)  # for the manifest
    remarks: list[str] = field(default_factory=list)  # for the user


def load_model(pretrained: PretrainedTarget, devices: Sequence[torch.device], depth: int | None = None) -> Any:
    """Load the target with plain floating-point weights. `depth` is its number of layers, if the caller cuts it."""
    pretrained.require_loadable()
    with pretrained.reading_weights():
        options = dequantising_options(pretrained.quantisation)
    model = _from_pretrained(pretrained, devices, options, depth)
    if pretrained.quant_method == "mxfp4":  # transformers 5.17 leaves the experts in bfloat16, whatever was asked for
        for weight in model.parameters():
            if weight.dtype == torch.bfloat16:
                weight.data = weight.data.to(model.dtype)
    return model


def load_for_extraction(pretrained: PretrainedTarget, devices: Sequence[torch.device], *, try_fp8: bool) -> LoadedModel:
    """Load the target, keeping FP8 weights as they are if `try_fp8` is set and the device can run them."""
    pretrained.require_served()
    method = pretrained.quant_method
    if not method:
        return LoadedModel(load_model(pretrained, devices))

    if method != "fp8":
        cause = "running them packed needs kernels from the Hub"
    elif not try_fp8:
        cause = "the store was begun so"
    else:
        try:
            model = _load_fp8_model(pretrained, devices)
        except fp8.Unsupported as unsupported:
            cause = str(unsupported)
        else:
            remark = "the target runs in FP8, activations included; --dtype bfloat16 would not"
            return LoadedModel(model, {method: fp8.AS_PUBLISHED}, [remark])
        gc.collect()  # there may be no room for a second copy beside the one that failed

    remark = f"the target's {method} weights are dequantised, because {cause}"
    return LoadedModel(load_model(pretrained, devices), {method: "dequantised"}, [remark])


def _load_fp8_model(pretrained: PretrainedTarget, devices: Sequence[torch.device]) -> Any:
    """Load the target with its FP8 weights as they are, or raise `fp8.Unsupported`."""
    if pretrained.dtype != "auto":
        raise fp8.Unsupported(f"--dtype {pretrained.dtype} asks for that")
    if any(".experts." in name for name, _ in pretrained.without_weights.named_parameters()):
        raise fp8.Unsupported("torch has no block-scaled FP8 product for experts")
    fp8.require_support(pretrained.quantisation, devices[0])
    try:
        model = _from_pretrained(pretrained, devices, {})
    except DFlashError as error:
        raise fp8.Unsupported(f"transformers cannot load it as it is ({reason(error)})") from None
    fp8.replace_linears(model)
    return model


def _from_pretrained(
    pretrained: PretrainedTarget,
    devices: Sequence[torch.device],
    quantisation_options: dict[str, Any],
    depth: int | None = None,
) -> Any:
    dtype = pretrained.dtype
    if dtype == "auto" and devices[0].type == "cpu":
        dtype = "float32"
    placement_options = _placement_options(devices)
    with pretrained.reading_weights(), fetching_refused():
        model, report = pretrained.auto_class.from_pretrained(
            pretrained.name,
            config=pretrained.thinker_config,  # None reads the checkpoint's own
            dtype=dtype,
            use_safetensors=True,  # the other format is a pickle
            use_kernels=False,
            output_loading_info=True,
            **pretrained.kernel_options,
            **pretrained.source_options,
            **placement_options,
            **quantisation_options,
        )
    if report["missing_keys"]:  # transformers would fill them with random numbers
        raise DFlashError(
            f"--model {pretrained.settings.model} lacks the weight {min(report['missing_keys'])}; "
            "give a whole causal LM checkpoint"
        )
    require_scales_used(report["unexpected_keys"], depth or pretrained.num_layers, pretrained.settings.model)
    return text_model_of(model, pretrained.auto_class).eval().requires_grad_(False)


def _placement_options(devices: Sequence[torch.device]) -> dict[str, Any]:
    if len(devices) == 1:
        return {"device_map": devices[0]}
    # Listing only these GPUs keeps the layers off those of other workers.
    free_bytes = {device.index: torch.cuda.mem_get_info(device)[0] for device in devices}
    return {"device_map": "balanced", "max_memory": free_bytes}
