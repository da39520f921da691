"""Decodes a batch of prompts with exactly the sampling that was asked for.

transformers' `generate` would mix in the checkpoint's own penalties and share one random stream across
the batch, and it keeps computing rows that have ended.
"""

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import TopKLogitsWarper, TopPLogitsWarper

from dflash_extract.settings import GenerateSettings
from dflash_extract.target.pretrained import PretrainedTarget
from dflash_shared.errors import DFlashError

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # by release of transformers and family of model


@torch.inference_mode()
def answer_batch(
    model: Any,
    prompts: list[list[int]],
    generators: list[torch.Generator],
    settings: GenerateSettings,
    pretrained: PretrainedTarget,
) -> list[list[int]]:
    """Return each prompt's answer, with its stop token if it ended by itself."""
    forward = _CachedForward(model, pretrained.name)
    tokens, mask = _left_padded(prompts, model.device)
    limits = [_answer_limit(len(prompt), settings, pretrained) for prompt in prompts]
    answers: list[list[int]] = [[] for _ in prompts]
    running = list(range(len(prompts)))  # for each row of the batch, the prompt that it answers

    def has_ended(prompt: int) -> bool:
        answer = answers[prompt]
        return answer[-1] in pretrained.stop_ids or len(answer) >= limits[prompt]

    while True:
        logits = forward.next_logits(tokens, mask)
        chosen = _next_tokens(logits, [generators[prompt] for prompt in running], settings)
        for prompt, token in zip(running, chosen.tolist(), strict=True):
            answers[prompt].append(token)
        tokens = chosen[:, None]

        kept_rows = [row for row, prompt in enumerate(running) if not has_ended(prompt)]
        if not kept_rows:
            return answers
        if len(kept_rows) < len(running):
            running = [running[row] for row in kept_rows]
            tokens = tokens[kept_rows]
            mask = mask[kept_rows]
            forward.keep_rows(kept_rows)
        mask = torch.cat([mask, torch.ones_like(tokens)], dim=1)


class _CachedForward:
    """Feeds a model new tokens and keeps its KV cache or recurrent state, whichever arguments its family takes."""

    def __init__(self, model: Any, model_name: str) -> None:
        self._model = model
        self._model_name = model_name
        self._parameters = inspect.signature(model.forward).parameters
        self._cache_name = self._cache_parameter()
        self._cache: Any = None

    def next_logits(self, tokens: Tensor, mask: Tensor) -> Tensor:
        """Return the logits after the last token, in float32: [rows, vocabulary].

        tokens: [rows, new tokens]. mask: [rows, cached and new tokens], which is 0 at padding.
        """
        arguments = {"input_ids": tokens, "attention_mask": mask, "use_cache": True, self._cache_name: self._cache}
        if "position_ids" in self._parameters:
            positions = (mask.cumsum(1) - 1).clamp(min=0)  # padding takes up no position
            arguments["position_ids"] = positions[:, -tokens.shape[1] :]
        if "logits_to_keep" in self._parameters:
            arguments["logits_to_keep"] = 1
        # Mamba multiplies its input by the mask, which fits only the prompt.
        if self._cache is not None and "mamba" in self._model.config.model_type:
            arguments["attention_mask"] = None

        output = self._model(**arguments)
        self._cache = output.get(self._cache_name)
        if self._cache is None:
            raise self._no_cache_error()
        return output.logits[:, -1].float()

    def keep_rows(self, rows: list[int]) -> None:
        self._cache.reorder_cache(torch.tensor(rows, device=self._model.device))

    def _cache_parameter(self) -> str:
        for name in _CACHE_NAMES:
            if name in self._parameters:
                return name
        raise self._no_cache_error()

    def _no_cache_error(self) -> DFlashError:
        return DFlashError(f"--model {self._model_name} keeps no decoding cache; answer the prompts with an engine")


def _left_padded(prompts: list[list[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    """Return tokens and mask, both [prompts, longest]. With padding on the left, all prompts end in one column."""
    longest = max(len(prompt) for prompt in prompts)
    tokens = []
    mask = []
    for prompt in prompts:
        padding = [0] * (longest - len(prompt))
        tokens.append(padding + prompt)
        mask.append(padding + [1] * len(prompt))
    return torch.tensor(tokens, device=device), torch.tensor(mask, device=device)


def _answer_limit(prompt_length: int, settings: GenerateSettings, pretrained: PretrainedTarget) -> int:
    if not pretrained.max_positions:
        return settings.max_new_tokens
    return min(settings.max_new_tokens, pretrained.max_positions - prompt_length)


def _next_tokens(logits: Tensor, generators: list[torch.Generator], settings: GenerateSettings) -> Tensor:
    """Choose one token for each row of logits: [rows, vocabulary]. Each row draws from its own generator."""
    if settings.temperature == 0:
        return logits.argmax(-1)
    logits = logits / settings.temperature
    if settings.top_k:
        logits = TopKLogitsWarper(settings.top_k)(None, logits)
    if settings.top_p < 1:
        logits = TopPLogitsWarper(settings.top_p)(None, logits)
    rows = zip(logits.softmax(-1), generators, strict=True)
    return torch.cat([torch.multinomial(probabilities, 1, generator=generator) for probabilities, generator in rows])
