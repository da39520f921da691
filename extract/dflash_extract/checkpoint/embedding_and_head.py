"""Taking the embedding and the LM head, which a drafter shares with its target, from a transformers model.

Some families scale the embedding, or scale or soft-cap the logits, and each has its own config keys for that. So these
factors are measured on the model. What will be stored is then compared with the model on a few tokens, and a model
that does anything more is refused. The decoder layers play no part, so a model that is cut to one layer will do.
"""

from typing import Any

import torch
from torch import Tensor, nn

from dflash_extract.checkpoint.pretrained import PretrainedTarget
from dflash_shared.devices import is_out_of_memory
from dflash_shared.errors import reason
from dflash_shared.target_head import Embedding, LMHead

_PROBE_TOKENS = 256
# Logits to send through the model's last step. A soft cap leaves the tiny one alone and makes the two huge ones equal.
_TINY_LOGIT = 2.0**-12
_HUGE_LOGITS = (2.0**20, 2.0**21)
_USUAL_LOGIT = 8.0
_TOLERANCE = 0.02  # a relative error; each rounding to bfloat16 adds up to 0.004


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
    if module is None:
        raise pretrained.unsupported("transformers names no LM head for it")
    if not isinstance(module, nn.Linear) or not module.weight.is_floating_point():
        raise pretrained.unsupported("its LM head is not a plain linear layer")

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
    if pretrained.vocab_size < pretrained.text_config.vocab_size:
        return table[: pretrained.vocab_size]
    return table


def _agree(ours: Tensor, theirs: Tensor) -> bool:
    """Whether two `[n, size]` tensors have the same rows, but for rounding."""
    if ours.shape != theirs.shape:
        return False
    if not ours.isfinite().all():  # extraction reports an overflow itself, with its fix
        return True
    ours = ours.float()
    errors = (ours - theirs.to(ours)).norm(dim=1)
    return bool((errors <= _TOLERANCE * ours.norm(dim=1)).all())


def _to_seven_digits(value: float) -> float:
    """Drop the digits beyond float32's precision."""
    return float(f"{value:.7g}")
