"""Batched decoding with exactly the sampling that was asked for.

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
    """Each prompt's answer, with its stop token if it ended by itself."""
    longest = max(map(len, prompts))
    tokens = torch.tensor([[0] * (longest - len(each)) + each for each in prompts], device=model.device)
    mask = torch.tensor([[0] * (longest - len(each)) + [1] * len(each) for each in prompts], device=model.device)
    room = [
        min(settings.max_new_tokens, pretrained.max_positions - len(each))
        if pretrained.max_positions
        else settings.max_new_tokens
        for each in prompts
    ]
    accepted = inspect.signature(model.forward).parameters
    cache_name = next((name for name in _CACHE_NAMES if name in accepted), _CACHE_NAMES[0])
    answers: list[list[int]] = [[] for _ in prompts]
    running = list(range(len(prompts)))
    cache = None
    while True:
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        optional = {"position_ids": positions, "logits_to_keep": 1}
        given = {name: value for name, value in optional.items() if name in accepted}
        # Mamba multiplies its input by the mask, which fits only the prompt.
        seen = None if cache is not None and "mamba" in model.config.model_type else mask
        output = model(input_ids=tokens, attention_mask=seen, use_cache=True, **given, **{cache_name: cache})
        cache = output.get(cache_name)
        if cache is None or cache_name not in accepted:
            raise DFlashError(f"--model {pretrained.name} keeps no decoding cache; answer the prompts with an engine")
        tokens = _choose(output.logits[:, -1].float(), [generators[row] for row in running], settings)[:, None]
        for row, token in zip(running, tokens[:, 0].tolist(), strict=True):
            answers[row].append(token)
        kept = [
            index
            for index, row in enumerate(running)
            if answers[row][-1] not in pretrained.stop_ids and len(answers[row]) < room[row]
        ]
        if not kept:
            return answers
        if len(kept) < len(running):
            running, tokens, mask = [running[index] for index in kept], tokens[kept], mask[kept]
            cache.reorder_cache(torch.tensor(kept, device=model.device))
        mask = torch.cat([mask, torch.ones_like(tokens)], dim=1)


def _choose(logits: Tensor, generators: list[torch.Generator], settings: GenerateSettings) -> Tensor:
    """logits: [rows, vocabulary]."""
    if settings.temperature == 0:
        return logits.argmax(-1)
    logits = logits / settings.temperature
    if settings.top_k:
        logits = TopKLogitsWarper(settings.top_k)(None, logits)
    if settings.top_p < 1:
        logits = TopPLogitsWarper(settings.top_p)(None, logits)
    rows = zip(logits.softmax(-1), generators, strict=True)
    return torch.cat([torch.multinomial(row, 1, generator=generator) for row, generator in rows])
