"""Taking the embedding and the LM head, which a drafter borrows, from a transformers model.

Some families scale the embedding, or scale or cap the logits, and each has its own config keys for that. So these
factors are measured on the model. The results do not depend on its decoder layers: a runner that has no whole
transformers model can pass one that is cut to a single layer.
"""

from typing import Any

import torch
from torch import Tensor, nn

from dflash_extract.target.pretrained import PretrainedTarget
from dflash_shared.target_head import Embedding, Head

_PROBE_TOKENS = 256
# Logits to send through the model's last step. A cap leaves the tiny one alone and makes the two huge ones equal.
_TINY_LOGIT = 2.0**-12
_USUAL_LOGIT = 8.0
_HUGE_LOGITS = (2.0**20, 2.0**21)


def measure_embedding(model: Any) -> Embedding:
    """Find the scale by comparing what the embedding module returns with the rows of its weight."""
    module = model.get_input_embeddings()
    weight = module.weight.detach()
    tokens = torch.arange(min(len(weight), _PROBE_TOKENS), device=weight.device)
    scale = (module(tokens).float().norm() / weight[tokens].float().norm()).item()
    if abs(scale - 1) < 1e-6:
        return Embedding(weight, 1.0)
    return Embedding(weight, _to_seven_digits(scale))


@torch.inference_mode()
def measure_head(model: Any, device: torch.device, pretrained: PretrainedTarget) -> Head:
    """Find the scale and the cap by seeing what the model makes of known logits. It takes its input on `device`."""
    module = model.get_output_embeddings()
    if not isinstance(module, nn.Linear) or not module.weight.is_floating_point():
        raise pretrained.unfit_error("its head is not a plain linear layer")

    sent = torch.tensor([_TINY_LOGIT, _USUAL_LOGIT, *_HUGE_LOGITS], device=module.weight.device)

    def replace_logits(module: nn.Module, inputs: Any, logits: Tensor) -> Tensor:
        return sent[None, :, None].expand_as(logits).clone()  # one value at each position, for the whole vocabulary

    with module.register_forward_hook(replace_logits):
        tokens = torch.zeros(1, len(sent), dtype=torch.long, device=device)
        tiny, usual, huge, huger = model(input_ids=tokens, use_cache=False).logits[0, :, 0].tolist()
    scale = _to_seven_digits(tiny / _TINY_LOGIT)
    cap = huge if huge == huger else None

    # The usual logit shows whether a scale and a cap are all that the model applies.
    unit_head = Head(torch.ones(1, 1), None, scale, cap)
    expected = unit_head(torch.tensor([[_USUAL_LOGIT]])).item()
    if abs(expected - usual) > 1e-2 * abs(usual):
        raise pretrained.unfit_error("its logits are not a scaled or capped output of its head")
    return Head(module.weight.detach(), module.bias, scale, cap)


def _to_seven_digits(value: float) -> float:
    """Drop the digits beyond float32's precision."""
    return float(f"{value:.7g}")
