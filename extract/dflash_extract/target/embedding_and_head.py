"""Taking the embedding and the LM head, which a drafter borrows, from a transformers model.

Some families scale the embedding, or scale or cap the logits, and each has its own config keys for that. So these
factors are measured on the model. What will be stored is then compared with the model on a few tokens, and a model
that does anything more is refused. The results do not depend on its decoder layers: a runner that has no whole
transformers model can pass one that is cut to a single layer.
"""

from typing import Any

import torch
from torch import Tensor, nn

from dflash_extract.target.pretrained import PretrainedTarget
from dflash_shared.devices import is_out_of_memory
from dflash_shared.errors import reason
from dflash_shared.target_head import Embedding, Head

_PROBE_TOKENS = 256
_PROBE_DOCUMENT = [5, 6, 7, 8]
# Logits to send through the model's last step. A cap leaves the tiny one alone and makes the two huge ones equal.
_TINY_LOGIT = 2.0**-12
_HUGE_LOGITS = (2.0**20, 2.0**21)
_USUAL_LOGIT = 8.0
_SLACK = 0.02  # as a share of a vector's length; each rounding to bfloat16 takes up to 0.004


@torch.no_grad()
def measure_embedding(model: Any, pretrained: PretrainedTarget) -> Embedding:
    """Find the scale by comparing what the embedding module returns with the rows of its weight."""
    module = model.get_input_embeddings()
    if not isinstance(getattr(module, "weight", None), Tensor):
        raise pretrained.unfit_error("its embedding is not one table of tokens")
    weight = _without_padding(module.weight.detach(), pretrained)

    # Inkling and Muse Glimmer end their embedding with a norm. vLLM, SGLang and transformers all give a drafter the
    # rows from before it, so those are what is stored.
    norm = getattr(module, "embed_norm", None)
    embedding = Embedding(weight, _embedding_scale(module) if norm is None else 1.0)

    tokens = torch.linspace(0, len(weight) - 1, _PROBE_TOKENS, device=weight.device).long()
    vectors = embedding(tokens)
    if norm is not None:
        vectors = norm(vectors.to(weight.dtype))
    if not _agree(vectors, module(tokens)):
        raise pretrained.unfit_error("its embedding is more than a table of tokens times a constant")
    return embedding


@torch.inference_mode()
def measure_head(model: Any, device: torch.device, pretrained: PretrainedTarget) -> Head:
    """Find the scale and the cap by seeing what the model makes of known logits. It takes its input on `device`."""
    module = model.get_output_embeddings()
    if module is None:
        raise pretrained.unfit_error("transformers names no LM head for it")
    if not isinstance(module, nn.Linear) or not module.weight.is_floating_point():
        raise pretrained.unfit_error("its head is not a plain linear layer")
    tokens = torch.tensor([_PROBE_DOCUMENT], device=device)
    head_input, own_logits = _head_input_and_logits(model, tokens, pretrained)

    sent = torch.tensor([_TINY_LOGIT, _USUAL_LOGIT, *_HUGE_LOGITS], device=module.weight.device)

    def replace_logits(module: nn.Module, inputs: Any, logits: Tensor) -> Tensor:
        return sent[None, :, None].expand_as(logits).clone()  # one value at each position, for the whole vocabulary

    with module.register_forward_hook(replace_logits):
        tiny, usual, huge, huger = model(input_ids=tokens, use_cache=False).logits[0, :, 0].tolist()
    scale = _to_seven_digits(tiny / _TINY_LOGIT)
    cap = huge if huge == huger else None
    bias = None if module.bias is None else _without_padding(module.bias, pretrained)
    head = Head(_without_padding(module.weight.detach(), pretrained), bias, scale, cap)

    # The usual logit shows a curve that is no cap, and the model's own logits show tokens that it treats apart.
    expected = Head(torch.ones(1, 1), None, scale, cap)(torch.tensor([[_USUAL_LOGIT]])).item()
    is_scale_and_cap = abs(expected - usual) <= 1e-2 * abs(usual)
    if not is_scale_and_cap or not _agree(head(head_input.to(head.weight.device)), own_logits):
        raise pretrained.unfit_error("its logits are not a scaled or capped output of its head")
    return head


def _embedding_scale(module: Any) -> float:
    tokens = torch.arange(min(len(module.weight), _PROBE_TOKENS), device=module.weight.device)
    scale = (module(tokens).float().norm() / module.weight[tokens].float().norm()).item()
    if abs(scale - 1) < 1e-6:
        return 1.0
    return _to_seven_digits(scale)


def _head_input_and_logits(model: Any, tokens: Tensor, pretrained: PretrainedTarget) -> tuple[Tensor, Tensor]:
    """Run the model as it is on tokens: [1, length]. Returns `[length, width]` and `[length, vocabulary]`."""
    head_inputs: list[Tensor] = []
    with model.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: head_inputs.append(inputs[0])):
        try:
            logits = model(input_ids=tokens, use_cache=False).logits
        except Exception as error:  # each model class raises kinds of its own
            if is_out_of_memory(error):
                raise
            raise pretrained.unfit_error(f"transformers cannot run it on tokens alone ({reason(error)})") from None
    if len(head_inputs) != 1 or head_inputs[0].shape[:-1] != tokens.shape:
        raise pretrained.unfit_error("its head does not read one state for each token")
    return head_inputs[0][0], logits[0]


def _without_padding(table: Tensor, pretrained: PretrainedTarget) -> Tensor:
    """Drop the rows that only round the table's size up, if the config names any."""
    if pretrained.vocab_size < pretrained.text_config.vocab_size:
        return table[: pretrained.vocab_size]
    return table


def _agree(ours: Tensor, theirs: Tensor) -> bool:
    """Whether two `[n, size]` tensors have the same rows, but for rounding."""
    if ours.shape != theirs.shape:
        return False
    if not ours.isfinite().all():  # extraction reports an overflow itself, with its cure
        return True
    ours = ours.float()
    errors = (ours - theirs.to(ours)).norm(dim=1)
    return bool((errors <= _SLACK * ours.norm(dim=1)).all())


def _to_seven_digits(value: float) -> float:
    """Drop the digits beyond float32's precision."""
    return float(f"{value:.7g}")
