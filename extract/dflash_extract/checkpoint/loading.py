"""Loads the target into a transformers model, and finds the parts that a drafter needs: layers, embedding and LM head.

transformers fills a missing or misshapen weight with random numbers, and drops one that it has no place for. Here each
is an error. Quantised weights are dequantised, which takes more memory but needs no kernel from the Hub.

Some families scale the embedding, or scale or soft-cap the logits, and each has its own config keys for that. So these
factors are measured on the model. What will be stored is then compared with the model on a few tokens, and a model
that does anything more is refused. The decoder layers play no part in that, so a model cut to one layer will do.
"""

import re
import warnings
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from dflash_extract.checkpoint.families import text_model_of, without_hub_kernels
from dflash_extract.checkpoint.pretrained import QUANTISATIONS, PretrainedTarget
from dflash_shared.devices import is_out_of_memory
from dflash_shared.errors import DFlashError, reason
from dflash_shared.target_head import Embedding, LMHead

_SCALE_NAME = re.compile(r"(weight|proj)_scale|\.scales$")
_OTHER_TOWER_NAME = re.compile(r"mtp|visual|vision|audio")  # mtp is a head for multi-token prediction
# Constants that older releases saved, and the scales of activations and the KV cache, which are not quantised here.
_HARMLESS_NAME = re.compile(
    r"(inv_freq|(attn|attention)\.bias|masked_bias|causal_mask|_extra_state|(input|activation|[qkv]|kv|prob)_scale)$"
)
_PROBE_TOKENS = 256
# Logits to send through the model's last step. A soft cap leaves the tiny one alone and makes the two huge ones equal.
_TINY_LOGIT = 2.0**-12
_HUGE_LOGITS = (2.0**20, 2.0**21)
_USUAL_LOGIT = 8.0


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
    model = model if pretrained.has_vision_tower else text_model_of(model, pretrained.auto_class)
    return model.eval().requires_grad_(False)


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
    # A checkpoint may also hold other towers, and layers past the decoder's last, which are never run.
    unused = []
    for name in sorted(report["unexpected_keys"]):
        layer = re.search(r"layers\.(\d+)\.", name)
        if not _OTHER_TOWER_NAME.search(name) and (layer is None or int(layer[1]) < depth):
            unused.append(name)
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


@torch.no_grad()
def measure_embedding(model: Any, pretrained: PretrainedTarget) -> Embedding:
    """Find the scale by comparing what the embedding module returns with the rows of its weight."""
    module = model.get_input_embeddings()
    if not isinstance(getattr(module, "weight", None), Tensor):
        raise pretrained.unsupported("its embedding is not one table of tokens")
    weight = _without_padding(module.weight.detach(), pretrained)

    # Inkling and Muse Glimmer end their embedding with a norm. vLLM, SGLang and transformers all give a drafter the
    # rows from before it, so those are what is stored.
    norm = getattr(module, "embed_norm", None)
    scale = 1.0
    if norm is None:
        tokens = torch.arange(min(len(module.weight), _PROBE_TOKENS), device=weight.device)
        ratio = (module(tokens).float().norm() / module.weight[tokens].float().norm()).item()
        scale = 1.0 if abs(ratio - 1) < 1e-6 else _to_seven_digits(ratio)
    embedding = Embedding(weight, scale)

    tokens = torch.linspace(0, len(weight) - 1, _PROBE_TOKENS, device=weight.device).long()
    vectors = embedding(tokens)
    if norm is not None:
        vectors = norm(vectors.to(weight.dtype))
    if not _agree(vectors, module(tokens)):
        raise pretrained.unsupported("its embedding is more than a table of tokens times a constant")
    return embedding


@torch.inference_mode()
def measure_lm_head(model: Any, device: torch.device, pretrained: PretrainedTarget) -> LMHead:
    """Find the scale and the soft cap by seeing what the model makes of known logits. Its input goes to `device`."""
    module = model.get_output_embeddings()
    if not isinstance(module, nn.Linear) or not module.weight.is_floating_point():
        raise pretrained.unsupported("transformers names no LM head for it that is a plain linear layer")

    tokens = torch.tensor([[5, 6, 7, 8]], device=device)
    final_states: list[Tensor] = []
    with module.register_forward_pre_hook(lambda _, inputs: final_states.append(inputs[0])):
        try:
            own_logits = model(input_ids=tokens, use_cache=False).logits[0]
        except Exception as error:  # each model class raises kinds of its own
            if is_out_of_memory(error):
                raise
            raise pretrained.unsupported(f"transformers cannot run it on tokens alone ({reason(error)})") from None
    if len(final_states) != 1 or final_states[0].shape[:-1] != tokens.shape:
        raise pretrained.unsupported("its LM head does not read one state for each token")

    # Each position gets one of these values as the logit of every token.
    sent = torch.tensor([_TINY_LOGIT, _USUAL_LOGIT, *_HUGE_LOGITS], device=module.weight.device)
    with module.register_forward_hook(lambda _, __, logits: sent[None, :, None].expand_as(logits).clone()):
        tiny, usual, huge, huger = model(input_ids=tokens, use_cache=False).logits[0, :, 0].tolist()
    scale = _to_seven_digits(tiny / _TINY_LOGIT)
    cap = huge if huge == huger else None
    bias = None if module.bias is None else _without_padding(module.bias, pretrained)
    lm_head = LMHead(_without_padding(module.weight.detach(), pretrained), bias, scale, cap)

    # The usual logit shows a curve that is no soft cap, and the model's own logits show tokens that it treats apart.
    expected = LMHead(torch.ones(1, 1), None, scale, cap)(torch.tensor([[_USUAL_LOGIT]])).item()
    is_scale_and_cap = abs(expected - usual) <= 1e-2 * abs(usual)
    if not is_scale_and_cap or not _agree(lm_head(final_states[0][0].to(module.weight.device)), own_logits):
        raise pretrained.unsupported("its logits are not a scaled or capped output of its LM head")
    return lm_head


def _without_padding(table: Tensor, pretrained: PretrainedTarget) -> Tensor:
    """Drop the rows that only round the table's size up, if the config names any."""
    return table[: pretrained.vocab_size] if pretrained.vocab_size < pretrained.text_config.vocab_size else table


def _agree(ours: Tensor, theirs: Tensor) -> bool:
    """Whether two `[n, size]` tensors have the same rows, but for rounding."""
    if ours.shape != theirs.shape:
        return False
    if not ours.isfinite().all():  # extraction reports an overflow itself, with its fix
        return True
    ours = ours.float()
    errors = (ours - theirs.to(ours)).norm(dim=1)
    return bool((errors <= 0.02 * ours.norm(dim=1)).all())  # each rounding to bfloat16 adds up to 0.004


def _to_seven_digits(value: float) -> float:
    """Drop the digits beyond float32's precision."""
    return float(f"{value:.7g}")
