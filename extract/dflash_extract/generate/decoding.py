"""Decodes a batch of prompts with exactly the sampling that was asked for.

transformers' `generate` would mix in the checkpoint's own penalties and share one random stream across
the batch, and it keeps computing rows that have ended.
"""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import TopKLogitsWarper, TopPLogitsWarper

from dflash_extract.chat.encoder import Encoder
from dflash_extract.settings import GenerateSettings
from dflash_shared.errors import DFlashError

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # by release of transformers and family of model
_NOT_FINITE = -1  # in place of a token


@torch.inference_mode()
def answer_batch(
    model: Any, requests: Sequence[tuple[list[int], torch.Generator, str]], settings: GenerateSettings, encoder: Encoder
) -> list[list[int]]:
    """Answer each prompt, which comes with its random stream and its place in the data. An answer includes its end."""
    prompts, generators, places = zip(*requests, strict=True)
    limits = [min(settings.max_new_tokens, encoder.max_length - len(prompt)) for prompt in prompts]
    answers: list[list[int]] = [[] for _ in prompts]
    running = list(range(len(prompts)))  # for each row of the batch, the prompt that it answers

    # With padding on the left, all prompts end in one column.
    padded = pad_sequence([torch.tensor(each) for each in prompts], True, -1, padding_side="left").to(model.device)
    tokens = padded.clamp(min=0)  # [rows, new tokens]
    mask = (padded >= 0).long()  # [rows, cached and new tokens]
    parameters = inspect.signature(model.forward).parameters  # families differ in the arguments that they take
    cache_name = next((name for name in _CACHE_NAMES if name in parameters), "past_key_values")
    cache = None

    while True:
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]  # padding takes up no position
        optional = {"position_ids": positions, "logits_to_keep": 1, "use_cache": True, cache_name: cache}
        arguments = {name: value for name, value in optional.items() if name in parameters or name == "use_cache"}
        # Mamba multiplies its input by the mask, which fits only the prompt.
        takes_mask = cache is None or "mamba" not in model.config.model_type
        output = model(input_ids=tokens, attention_mask=mask if takes_mask else None, **arguments)
        cache = output.get(cache_name)
        if cache is None or cache_name not in parameters:
            raise DFlashError(f"--model {settings.model} keeps no decoding cache; answer the prompts with an engine")

        chosen = _next_tokens(output.logits[:, -1].float(), [generators[prompt] for prompt in running], settings)
        kept_rows = []
        for row, (prompt, token) in enumerate(zip(running, chosen.tolist(), strict=True)):
            if token == _NOT_FINITE:
                cure = "use --dtype bfloat16 or float32, with a new --out"
                if model.dtype != torch.float16:  # nothing has a wider range
                    cure = "check its weights"
                raise DFlashError(f"the target's logits for {places[prompt]} are not finite; {cure}")
            answers[prompt].append(token)
            if len(answers[prompt]) < limits[prompt] and not encoder.turn_ends.has_ended(answers[prompt]):
                kept_rows.append(row)
        if not kept_rows:
            return answers

        tokens = chosen[:, None]
        if len(kept_rows) < len(running):
            running = [running[row] for row in kept_rows]
            tokens = tokens[kept_rows]
            mask = mask[kept_rows]
            cache.reorder_cache(torch.tensor(kept_rows, device=model.device))
        mask = torch.cat([mask, torch.ones_like(tokens)], dim=1)


def _next_tokens(logits: Tensor, generators: list[torch.Generator], settings: GenerateSettings) -> Tensor:
    """Choose one token for each row of logits: [rows, vocabulary]. Each row draws from its own generator.

    A bad row is marked in the result, so that checking costs no wait for the device.
    """
    largest, chosen = logits.max(-1)
    is_finite = largest.isfinite()  # a NaN spreads to the maximum, while -inf only rules its own token out
    if settings.temperature:
        logits = logits.where(is_finite[:, None], 0) / settings.temperature
        if settings.top_k:
            logits = TopKLogitsWarper(settings.top_k)(None, logits)
        if settings.top_p < 1:
            logits = TopPLogitsWarper(settings.top_p)(None, logits)
        rows = zip(logits.softmax(-1), generators, strict=True)
        chosen = torch.cat([torch.multinomial(row, 1, generator=generator) for row, generator in rows])
    return chosen.where(is_finite, _NOT_FINITE)
