"""Loading the target's weights into a transformers model, on one device or spread over several GPUs.

transformers fills a missing or misshapen weight with random numbers, and drops one that it has no place for. Here each
is an error. Quantised weights are dequantised, which takes more memory but needs no kernel from the Hub.
`--engine vllm` runs them as they are.
"""

import re
import warnings
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import nn

from dflash_extract.checkpoint.families import text_model_of, without_hub_kernels
from dflash_extract.checkpoint.pretrained import QUANTISATIONS, PretrainedTarget
from dflash_shared.errors import DFlashError

_SCALE_NAME = re.compile(r"(weight|proj)_scale|\.scales$")
_OTHER_TOWER_NAME = re.compile(r"mtp|visual|vision|audio")  # mtp is a head for multi-token prediction
_LAYER_NUMBER = re.compile(r"layers\.(\d+)\.")
# Constants that older releases saved, and the scales of activations and the KV cache, which are not quantised here.
_HARMLESS_NAME = re.compile(
    r"(inv_freq|(attn|attention)\.bias|masked_bias|causal_mask|_extra_state|(input|activation|[qkv]|kv|prob)_scale)$"
)


def load_model(pretrained: PretrainedTarget, devices: Sequence[torch.device], depth: int | None = None) -> Any:
    """Load the target with plain floating-point weights. `depth` is its number of layers, if the caller cuts it."""
    pretrained.require_loadable()
    options: dict[str, Any] = {"dtype": pretrained.dtype, "device_map": devices[0]}
    if pretrained.dtype == "auto" and devices[0].type == "cpu":
        options["dtype"] = "float32"
    if len(devices) > 1:  # listing only these GPUs keeps the layers off those of other workers
        options["device_map"] = "balanced"
        options["max_memory"] = {device.index: torch.cuda.mem_get_info(device)[0] for device in devices}
    if pretrained.base_model == pretrained.name:
        # Otherwise transformers applies an adapter that lies beside the weights, and then reports only on that.
        options["adapter_kwargs"] = {"subfolder": "no-adapter"}

    with pretrained.reading_weights(), without_hub_kernels():
        if pretrained.quant_method:
            config_class = getattr(transformers, QUANTISATIONS[pretrained.quant_method])
            options["quantization_config"] = config_class(**pretrained.quantisation | {"dequantize": True})
        model, report = pretrained.auto_class.from_pretrained(
            pretrained.checkpoint.name,
            config=pretrained.thinker_config,  # None reads the checkpoint's own
            use_safetensors=True,  # the other format is a pickle
            use_kernels=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that the report names them
            **pretrained.kernel_options,
            **pretrained.source_options,
            **options,
        )
    _require_exact_weights(model, report, pretrained, depth or pretrained.num_layers)

    if pretrained.quant_method == "mxfp4":  # transformers 5.17 leaves the experts in bfloat16, whatever was asked for
        for weight in model.parameters():
            if weight.dtype == torch.bfloat16:
                weight.data = weight.data.to(model.dtype)
    if pretrained.adapter:
        with pretrained.reading_weights(), warnings.catch_warnings(action="ignore"):  # peft's, which the merge checks
            model = pretrained.adapter.merged_into(model)
    return text_model_of(model, pretrained.auto_class).eval().requires_grad_(False)


def find_decoder_layers(model: Any, pretrained: PretrainedTarget) -> nn.ModuleList:
    """Find the list of layers by its length, since families name it differently."""
    # The decoder comes first, because a vision tower may have as many layers.
    for module in (*model.get_decoder().modules(), *model.modules()):
        if isinstance(module, nn.ModuleList) and len(module) == pretrained.num_layers:
            return module
    raise pretrained.unsupported(f"its {pretrained.num_layers} layers are not in one list")


def _require_exact_weights(model: Any, report: dict[str, Any], pretrained: PretrainedTarget, depth: int) -> None:
    subject = pretrained.checkpoint.name
    if missing := report["missing_keys"]:
        raise DFlashError(f"{subject} lacks the weight {min(missing)}; give a complete causal LM checkpoint")
    unused = [name for name in sorted(report["unexpected_keys"]) if _belongs_to_decoder(name, depth)]
    if scale := next(filter(_SCALE_NAME.search, unused), None):  # the weights were cast without it
        raise DFlashError(
            f"{subject} is quantised in a layout that cannot be dequantised (it has {scale}); "
            "give the checkpoint that it was made from"
        )
    fix = "give the config.json that the weights were saved with"
    if report["mismatched_keys"]:
        name, found, expected = min(report["mismatched_keys"])
        raise DFlashError(f"{subject} has a {name} of shape {[*found]}, and its config asks for {[*expected]}; {fix}")
    if pretrained.engine == "vllm":  # which has model code of its own, and is checked against this model's states
        return
    modules = dict(model.named_modules())
    for name in unused:
        owner = name
        while owner not in modules:
            owner = owner.rpartition(".")[0]
        is_extra_head = isinstance(modules[owner], transformers.PreTrainedModel | nn.ModuleList)  # such as a value head
        if not is_extra_head and not _HARMLESS_NAME.search(name):
            raise DFlashError(
                f"{subject} has the weight {name}, which {type(model).__name__} would not use; "
                f"{fix}, or remove that weight if it is left over"
            )


def _belongs_to_decoder(weight_name: str, num_layers: int) -> bool:
    """A checkpoint may also hold other towers, and layers past the decoder's last, which are never run."""
    if _OTHER_TOWER_NAME.search(weight_name):
        return False
    layer = _LAYER_NUMBER.search(weight_name)
    return layer is None or int(layer[1]) < num_layers
