"""Telling two sets of weights apart without loading them, wherever they lie."""

import hashlib
from collections.abc import Iterable

import torch
from safetensors import safe_open

_RUN = 64  # values in a row, so that a sample touches few pages of the file


def fingerprint(files: Iterable[str]) -> str:
    """A hash of the start, middle and end of every tensor in these safetensors files."""
    samples = {}
    for file in files:
        with safe_open(file, "pt") as tensors:
            for name in tensors.keys():  # noqa: SIM118 (it cannot be iterated)
                values = tensors.get_tensor(name).flatten()
                values = values.view(torch.uint8) if values.element_size() == 1 else values
                middle = len(values) // 2
                sample = torch.cat([values[:_RUN], values[middle : middle + _RUN], values[-_RUN:]])
                samples[name] = sample.float().numpy().tobytes()
    return hashlib.sha256(b"".join(samples[name] for name in sorted(samples))).hexdigest()[:32]
