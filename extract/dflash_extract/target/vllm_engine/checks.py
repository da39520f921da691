"""Checking at the start that vLLM gives what the store is to hold. A wrong layer would show in no loss curve."""

import torch
from torch import Tensor

from dflash_extract.target.vllm_engine.rank import Prediction
from dflash_shared.errors import DFlashError
from dflash_shared.target_head import Head

_PROBE_TOKENS = 16
# How far one layer's states may be from transformers', as a share of their length.
_FLOAT32_SLACK = 0.01
_HALF_SLACK = 0.05
_QUANTISED_SLACK = 0.15  # vLLM rounds the activations too, and transformers does not
_LOGPROB_SLACK = 0.3  # in nats; bfloat16 rounds a logit of 40 by up to 0.125
_CURE = "use another release of vLLM or other --engine-args, or --engine transformers"


def probe_document(vocab_size: int, max_length: int) -> Tensor:
    """Tokens from the first half of the vocabulary. Its ends hold special tokens, and rows that were never trained."""
    return torch.linspace(vocab_size // 8, vocab_size // 2, min(_PROBE_TOKENS, max_length)).long()


def require_same_layer(states: Tensor, expected: Tensor, *, is_quantised: bool) -> None:
    """Both are `[tokens, width]`. vLLM numbers all layers by one rule, so the first stands for them all."""
    slack = _FLOAT32_SLACK if states.dtype == torch.float32 else _HALF_SLACK
    if is_quantised:
        slack = _QUANTISED_SLACK
    expected = expected.float()
    errors = (states.float() - expected).norm(dim=1) / expected.norm(dim=1)
    error = errors.median().item()  # rounding may send a few tokens to other experts
    if not error <= slack:
        raise DFlashError(
            f"what vLLM gives as the output of layer 0 is {error:.0%} away from that layer's output in transformers, "
            f"so the store would not hold the layers asked for; {_CURE}"
        )


def require_same_predictions(head: Head, final: Tensor, predictions: list[Prediction]) -> None:
    """final: [documents, width], the head's input at each one's last token."""
    for logprobs, prediction in zip(head(final).log_softmax(1).cpu(), predictions, strict=True):
        ours = logprobs[prediction.token].item() if prediction.token < len(logprobs) else -torch.inf
        is_likeliest = ours >= logprobs.max().item() - _LOGPROB_SLACK  # rounding may break a tie either way
        if not is_likeliest or not abs(ours - prediction.logprob) <= _LOGPROB_SLACK:
            raise DFlashError(
                f"vLLM predicts token {prediction.token} with a log-probability of {prediction.logprob:.2f}, but the "
                f"head that would be stored predicts {logprobs.argmax()} with {logprobs.max():.2f}; {_CURE}"
            )
