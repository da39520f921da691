"""Loading the target's weights into a transformers model, on one device or spread over several GPUs.

Quantised weights are dequantised, which takes more memory but needs no kernel from the Hub. `--engine vllm` runs them
as they are.
"""

from collections.abc import Sequence
from typing import Any

import torch

from dflash_extract.target.hub_kernels import fetching_refused
from dflash_extract.target.model_classes import text_model_of
from dflash_extract.target.pretrained import PretrainedTarget
from dflash_extract.target.quantised import dequantising_options, require_scales_used
from dflash_shared.errors import DFlashError


def load_model(pretrained: PretrainedTarget, devices: Sequence[torch.device], depth: int | None = None) -> Any:
    """Load the target with plain floating-point weights. `depth` is its number of layers, if the caller cuts it."""
    pretrained.require_loadable()
    with pretrained.reading_weights():
        quantisation_options = dequantising_options(pretrained.quantisation)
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
    model = text_model_of(model, pretrained.auto_class).eval().requires_grad_(False)
    if pretrained.quant_method == "mxfp4":  # transformers 5.17 leaves the experts in bfloat16, whatever was asked for
        for weight in model.parameters():
            if weight.dtype == torch.bfloat16:
                weight.data = weight.data.to(model.dtype)
    return model


def _placement_options(devices: Sequence[torch.device]) -> dict[str, Any]:
    if len(devices) == 1:
        return {"device_map": devices[0]}
    # Listing only these GPUs keeps the layers off those of other workers.
    free_bytes = {device.index: torch.cuda.mem_get_info(device)[0] for device in devices}
    return {"device_map": "balanced", "max_memory": free_bytes}
