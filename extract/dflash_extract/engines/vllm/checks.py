"""Checking at start-up that vLLM gives what the store is to hold. A wrong layer would show in no loss curve.

The reference is transformers, with only the target's first layer loaded. That also gives the embedding and the LM head,
with their scales, just as the other engine stores them.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from dflash_extract.checkpoint.embedding_and_head import measure_embedding, measure_lm_head
from dflash_extract.checkpoint.families import NEXT_ATTENTION_INPUT, hook_layer
from dflash_extract.checkpoint.loading import find_decoder_layers, load_model
from dflash_extract.checkpoint.pretrained import PretrainedTarget
from dflash_extract.engines.vllm.rank import Prediction
from dflash_shared.errors import DFlashError
from dflash_shared.target_head import Embedding, LMHead

_PROBE_TOKENS = 16
# The relative error of one layer's states against transformers'.
_FLOAT32_TOLERANCE = 0.01
_HALF_TOLERANCE = 0.05
_QUANTISED_TOLERANCE = 0.15  # vLLM rounds the activations too, and transformers does not
_LOGPROB_TOLERANCE = 0.3  # in nats; bfloat16 rounds a logit of 40 by up to 0.125
_FIX = "use another release of vLLM or other --engine-args, or --engine transformers"


@dataclass(frozen=True)
class FirstLayer:
    dtype: torch.dtype
    embedding: Embedding  # on the CPU, since it is only stored
    lm_head: LMHead
    states: Tensor  # [tokens, hidden], anchor layer 0 for the probe


def probe_document(vocab_size: int, max_length: int) -> Tensor:
    """Tokens from the first half of the vocabulary. Its ends hold special tokens, and ids that were never trained."""
    return torch.linspace(vocab_size // 8, vocab_size // 2, min(_PROBE_TOKENS, max_length)).long()


@torch.no_grad()
def run_first_layer(pretrained: PretrainedTarget, device: torch.device, probe: Tensor) -> FirstLayer:
    """probe: [tokens]. Of the model, only the embedding and the LM head outlive this call."""
    all_layers = find_decoder_layers(pretrained.meta_model, pretrained)
    path = next(name for name, module in pretrained.meta_model.named_modules() if module is all_layers)
    depth = 2 if pretrained.family in NEXT_ATTENTION_INPUT else 1

    # The list of layers is cut as the model is built, so no weights of the others are read. A config with fewer
    # layers would not do, since some families' shapes and scales depend on that number.
    def cut(parent: nn.Module, name: str, module: nn.Module) -> nn.Module:
        if name == path.rpartition(".")[2] and isinstance(module, nn.ModuleList) and len(module) == len(all_layers):
            return nn.ModuleList(list(module)[:depth])
        return module

    with register_module_module_registration_hook(cut):  # type: ignore[arg-type]  # torch documents the replacing
        model = load_model(pretrained, [device], depth)
    config = model.config.get_text_config(decoder=True)
    if isinstance(vars(config).get("layer_types"), list):  # some families insist on one layer for each of these
        config.layer_types = config.layer_types[:depth]

    embedding = measure_embedding(model, pretrained)
    lm_head = measure_lm_head(model, device, pretrained)
    captured: list[Tensor] = []
    with hook_layer(model.get_submodule(path), 0, pretrained.family, lambda states: captured.append(states.clone())):
        model(input_ids=probe[None].to(device), use_cache=False)
    return FirstLayer(model.dtype, replace(embedding, weight=embedding.weight.cpu()), lm_head, captured[0][0])


def require_same_layer(states: Tensor, expected: Tensor, *, is_quantised: bool) -> None:
    """Both are `[tokens, hidden]`. vLLM numbers all layers by one rule, so the first stands for them all."""
    tolerance = _FLOAT32_TOLERANCE if states.dtype == torch.float32 else _HALF_TOLERANCE
    if is_quantised:
        tolerance = _QUANTISED_TOLERANCE
    expected = expected.float()
    errors = (states.float() - expected).norm(dim=1) / expected.norm(dim=1)
    error = errors.median().item()  # rounding may send a few tokens to other experts
    if not error <= tolerance:
        raise DFlashError(
            f"what vLLM gives as the output of layer 0 is {error:.0%} away from that layer's output in transformers, "
            f"so the store would not hold the layers asked for; {_FIX}"
        )


def require_same_predictions(lm_head: LMHead, final: Tensor, predictions: list[Prediction]) -> None:
    """final: [documents, hidden], the LM head's input at each one's last token."""
    for logprobs, prediction in zip(lm_head(final).log_softmax(1).cpu(), predictions, strict=True):
        ours = logprobs[prediction.token].item() if prediction.token < len(logprobs) else -torch.inf
        is_likeliest = ours >= logprobs.max().item() - _LOGPROB_TOLERANCE  # rounding may break a tie either way
        if not is_likeliest or not abs(ours - prediction.logprob) <= _LOGPROB_TOLERANCE:
            raise DFlashError(
                f"vLLM predicts token {prediction.token} with a log-probability of {prediction.logprob:.2f}, but the "
                f"LM head that would be stored predicts {logprobs.argmax()} with {logprobs.max():.2f}; {_FIX}"
            )
