"""Telling two sets of weights apart without reading them whole.

Only a few values of each tensor are hashed. That tells a fine-tuned model from its base, but it is no checksum.
"""

import hashlib
from collections.abc import Iterable

import torch
from safetensors import safe_open

_RUN_LENGTH = 64  # values are sampled in runs, so that a sample touches few pages of the file


def fingerprint(files: Iterable[str]) -> str:
    """Hash the start, middle and end of every tensor in these safetensors files, however they are sharded."""
    samples = {}
    for file in files:
        with safe_open(file, "pt") as tensors:
            for name in tensors.keys():  # noqa: SIM118 (it cannot be iterated)
                samples[name] = _sample_bytes(tensors.get_tensor(name))
    return hashlib.sha256(b"".join(samples[name] for name in sorted(samples))).hexdigest()[:32]


def _sample_bytes(tensor: torch.Tensor) -> bytes:
    values = tensor.flatten()
    if values.element_size() == 1:  # quantised weights count as their bits
        values = values.view(torch.uint8)
    middle = len(values) // 2
    sample = torch.cat([values[:_RUN_LENGTH], values[middle : middle + _RUN_LENGTH], values[-_RUN_LENGTH:]])
    return sample.float().numpy().tobytes()
