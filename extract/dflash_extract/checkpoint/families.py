"""What differs between model families: the class that builds one, the kernels that it asks for, and its layers.

A store must hold the hidden states that the drafter will be given when it is served. That is usually each anchor
layer's output. The exceptions here were read from the source of vLLM 0.36 and SGLang 1.0, and are listed by the
`model_type` of the text model's config. `dflash_shared.engine_targets` says which engine serves which family.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import transformers
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers.integrations import hub_kernels

from dflash_shared.terminal import note

# These pass several residual streams from layer to layer. A drafter is given their mean,
MEAN_OF_STREAMS = ("deepseek_v4", "glm5_next_text")
# or the mix of them that the next layer's attention reads.
NEXT_ATTENTION_INPUT = ("qwen4_exp_text", "qwen4_moe_text", "qwen4_text")
# DeepStack adds the vision tower's features between the first layers. A drafter is given the sum.
DEEPSTACK = ("qwen3_vl_text", "qwen3_vl_moe_text", "qwen3_omni_moe_text")
# Neither engine gives a drafter the hidden states of these.
UNSERVED = ("gemma3n_text", "hy_v4", "hy_v4_vl_text", "longcat_flash", "xlm")

# In order of preference. Where a multimodal family has a causal class, that mostly leaves out the other towers.
_AUTO_CLASSES = (
    "AutoModelForCausalLM",
    "AutoModelForMultimodalLM",
    "AutoModelForImageTextToText",
    "AutoModelForSeq2SeqLM",  # some wrappers for audio are listed only here
)
# What torch itself provides. Even `flash_attention_2` comes from the Hub when its package is missing.
_BUILT_IN_KERNELS = {
    "attn_implementation": (None, "eager", "sdpa"),
    "experts_implementation": (None, "eager", "batched_mm", "grouped_mm"),
}


def hook_layer(layers: nn.ModuleList, layer: int, family: str, receive: Callable[[Tensor], None]) -> RemovableHandle:
    """Register a forward hook that passes on an anchor layer's hidden states, `[batch, length, hidden]`."""
    if family in DEEPSTACK and layer + 1 < len(layers):
        return layers[layer + 1].register_forward_pre_hook(lambda _, inputs: receive(inputs[0]))
    module = layers[layer]
    if family in NEXT_ATTENTION_INPUT:
        module = layers[layer + 1].get_submodule("attn_hyper_connection")  # an anchor layer is never the last

    def hook(module: nn.Module, inputs: Any, output: Any) -> None:
        states = output if isinstance(output, Tensor) else output[0]
        receive(states.mean(dim=2) if family in MEAN_OF_STREAMS else states)

    return module.register_forward_hook(hook)


def auto_class_for(config: Any, trust_remote_code: bool, *, with_towers: bool) -> Any | None:
    """The class that loads this checkpoint, or None if it holds no causal LM. `with_towers` prefers a wrapper."""
    is_classifier = config.model_type == "shieldgemma2"  # which transformers lists with the models that write text
    if config.is_encoder_decoder or is_classifier:
        return None
    if config.model_type == "emu3":  # its causal class misses weights
        return transformers.AutoModelForMultimodalLM
    own_classes = getattr(config, "auto_map", ()) if trust_remote_code else ()
    causal, *wrappers = _AUTO_CLASSES
    for name in (*wrappers, causal) if with_towers else _AUTO_CLASSES:
        auto_class = getattr(transformers, name)
        if name in own_classes or type(config) in auto_class._model_mapping:
            return auto_class
    return None


def thinker_config(config: Any) -> Any | None:
    """The config of the part of a Qwen Omni model that writes text, or None for any other model.

    Only that part is loaded, because the full model also loads its voices, from a pickle.
    """
    thinker = getattr(config, "thinker_config", None)
    if thinker is not None:
        thinker.dtype = config.dtype
        if hasattr(config, "quantization_config"):
            thinker.quantization_config = config.quantization_config
    return thinker


def text_model_of(model: Any, auto_class: Any) -> Any:
    """The part of a model to run on text. A wrapper that demands an image, as BLIP-2 does, has a causal LM inside."""
    inner = getattr(model, "language_model", None)
    is_causal_lm = isinstance(inner, transformers.PreTrainedModel) and inner.get_output_embeddings() is not None
    return inner if is_causal_lm and auto_class is not transformers.AutoModelForCausalLM else model


def drop_named_kernels(config: Any, model: str) -> dict[str, None]:
    """Reset each attention or experts implementation that `config` names and torch lacks.

    `from_pretrained` reads the config anew, so this also returns the options that reset them there.
    """
    options: dict[str, None] = {}
    text_config = config.get_text_config(decoder=True)
    for name, built_in in _BUILT_IN_KERNELS.items():
        named = [getattr(config, f"_{name}", None), getattr(text_config, f"_{name}", None)]
        if outside := [kernel for kernel in named if kernel not in built_in]:
            note(f"{model} names {outside[0]} as its {name}; using torch's own, since no kernel is fetched")
            setattr(config, f"_{name}", None)
            options[name] = None
    return options


@contextmanager
def without_hub_kernels() -> Iterator[None]:
    """Within this block, a model class that asks the Hub for a kernel gets none, and falls back on torch.

    Such a kernel is code that the user did not ask to run. transformers has two more ways to fetch one: `use_kernels`,
    which `load_model` turns off, and a config that names it, which `drop_named_kernels` resets.
    """

    def refuse(name: str, **_: Any) -> None:
        raise ImportError(f"it needs the kernel {name}, and none is fetched from the Hub")

    # Importing GPT-Neo's module asks the `kernels` package itself for flash attention, to see whether it is there.
    package = sys.modules.get("kernels") or SimpleNamespace(get_kernel=None)
    # Without that package, transformers has no `get_kernel_hub`.
    with patch.object(hub_kernels, "get_kernel_hub", refuse, create=True), patch.object(package, "get_kernel", refuse):
        yield
