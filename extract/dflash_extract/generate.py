"""Have the target answer prompts, and keep the answers as token ids.

Text would not do: an answer often tokenises differently from how it was generated. The output has one
row for each prompt, in order, so the rows that are already there say where to resume.
"""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from datetime import date
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dflash_extract.chat import prompt_tokens
from dflash_extract.checkpoint import Checkpoint
from dflash_extract.decoding import answer_batch
from dflash_extract.rows import read_rows, require_file
from dflash_extract.settings import GenerateSettings
from dflash_shared.devices import enough_memory, pick_device
from dflash_shared.errors import DFlashError
from dflash_shared.files import LOCK, sole_writer
from dflash_shared.settings import require_same
from dflash_shared.terminal import note, progress

_ROW_START = b'{"sampling":'
_NAMES = ("model", "revision")  # for the record: the same weights may lie elsewhere
_WINDOW_BATCHES = 4  # batches sorted by length together: more means less padding, and more lost to a crash


def generate(settings: GenerateSettings) -> int:
    """Bring `settings.out` up to date, and return the number of answers in it."""
    out = settings.out
    require_file(settings.data)
    if out.is_dir():
        raise DFlashError(f"--out {out} is a folder; give the path of a JSONL file")
    if not settings.temperature and (settings.top_k or settings.top_p < 1):
        raise DFlashError("--top-k and --top-p have no effect on greedy decoding; give a --temperature as well")
    device = pick_device(settings.device)
    checkpoint = Checkpoint(settings)
    checkpoint.today = _date_of(out) or checkpoint.today
    lengths = [len(prompt) for prompt in _prompts(settings, checkpoint)]  # finds bad rows before the weights load
    total, switch = len(lengths), checkpoint.rope_switch
    if switch and max(lengths) + settings.max_new_tokens > switch:
        note(f"warning: this target changes its RoPE past {switch:,} tokens, so longer batches can answer differently")
    sampling = {"model": checkpoint.name, "revision": checkpoint.revision, "weights": checkpoint.fingerprint}
    sampling |= {"date": checkpoint.template_date} if checkpoint.template_date else {}
    sampling |= settings.binding()
    with sole_writer(out, out.with_name(f".{out.name}{LOCK}")), enough_memory("repeat with a lower --batch-size"):
        prompts = _prompts(settings, checkpoint)
        done, whole_bytes = _answered(out, prompts, total, sampling)
        if done >= total:
            return done
        with enough_memory("choose another --device or --dtype bfloat16"):
            model = checkpoint.load_model([device])
        with out.open("ab") as file, progress("generate", total, "prompts", done) as advance:
            file.truncate(whole_bytes)
            while window := list(islice(prompts, settings.batch_size * _WINDOW_BATCHES)):
                answers: dict[int, list[int]] = {}
                by_length = sorted(range(len(window)), key=lambda index: len(window[index]))
                for first in range(0, len(window), settings.batch_size):
                    batch = by_length[first : first + settings.batch_size]
                    generators = [_generator(settings.seed, done + index, device) for index in batch]
                    results = answer_batch(model, [window[i] for i in batch], generators, settings, checkpoint)
                    answers.update(zip(batch, results, strict=True))
                    advance(len(batch))
                file.writelines(_line(prompt, answers[index], sampling) for index, prompt in enumerate(window))
                file.flush()
                os.fsync(file.fileno())
                done += len(window)
    return done


def _prompts(settings: GenerateSettings, checkpoint: Checkpoint) -> Iterator[list[int]]:
    for row in islice(read_rows(settings.data), settings.limit):
        if row.is_tokenised:
            tokens, mask = row.tokens_and_mask(checkpoint.vocab_size)
            prompt = tokens[: mask.index(True)] if any(mask) else tokens
        else:
            prompt = prompt_tokens(row, checkpoint)
        if not prompt:
            raise row.error("the prompt is empty; give it unsupervised tokens to answer or remove the row")
        if checkpoint.max_positions and len(prompt) >= checkpoint.max_positions:
            raise row.error(
                f"the prompt's {len(prompt)} tokens fill the target's {checkpoint.max_positions} positions; "
                "shorten or remove it"
            )
        yield prompt


def _date_of(out: Path) -> date | None:
    """The date that the template printed when this file was begun."""
    with suppress(OSError, ValueError, LookupError, TypeError), out.open("rb") as file:
        return date.fromisoformat(json.loads(file.readline())["sampling"]["date"])
    return None


def _generator(seed: int, prompt_index: int, device: torch.device) -> torch.Generator:
    """Each prompt has its own stream, so batching and resuming do not change what is drawn."""
    return torch.Generator(device).manual_seed(int(np.random.SeedSequence([seed, prompt_index]).generate_state(1)[0]))


def _line(prompt: list[int], answer: list[int], sampling: dict[str, Any]) -> bytes:
    row = {"sampling": sampling, "input_ids": prompt + answer, "loss_mask": [0] * len(prompt) + [1] * len(answer)}
    return json.dumps(row, separators=(",", ":")).encode() + b"\n"


def _answered(out: Path, prompts: Iterator[list[int]], total: int, sampling: dict[str, Any]) -> tuple[int, int]:
    """Rows and bytes of `out` that are whole. Checks them against, and consumes, the same `prompts`."""
    done = whole_bytes = 0
    if not out.exists():
        return done, whole_bytes
    foreign = DFlashError(f"{out} holds rows that `generate` did not write; choose another --out")
    with out.open("rb") as file:
        for line in file:
            if not line.endswith(b"\n") and _ROW_START.startswith(line[: len(_ROW_START)]):
                break  # the process died while writing this row
            try:
                row = json.loads(line)
                saved, prompt = dict(row["sampling"]), row["input_ids"][: row["loss_mask"].index(1)]
            except (ValueError, LookupError, TypeError, AttributeError):
                raise foreign from None
            if saved.get("weights") != sampling["weights"]:
                raise DFlashError(f"{out} holds answers from other weights than --model has now; choose another --out")
            require_same(saved, {name: sampling[name] for name in sampling if name not in _NAMES}, out, "--out")
            if done < total and prompt != next(prompts):
                raise DFlashError(
                    f"{out} line {done + 1} answers another prompt; repeat its --data and template "
                    "or choose another --out"
                )
            done += 1
            whole_bytes += len(line)
    return done, whole_bytes
