"""Random numbers as pure functions of the seed and of where they are used.

No generator outlives one use. So a resume has no random state to restore, and a change of noise leaves
order and anchors as they were.
"""

from enum import IntEnum

import numpy as np
import torch


class Stream(IntEnum):
    WEIGHTS = 1
    ORDER = 2
    ANCHORS = 3
    NOISE = 4
    CONTROL = 5
    VOCABULARY = 6


def numpy_generator(seed: int, stream: Stream, *place: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(stream, *place)))


def torch_generator(device: torch.device, seed: int, stream: Stream, *place: int) -> torch.Generator:
    return torch.Generator(device).manual_seed(int(numpy_generator(seed, stream, *place).integers(2**63)))
