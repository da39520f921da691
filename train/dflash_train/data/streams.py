"""Random generators that depend only on the seed and on where they are used.

Each use builds its own generator from the seed, a stream and a key, such as a step and a document. So a resume
has no random state to restore, and a change to the noise leaves the order of documents and the anchors as they were.
"""

from enum import IntEnum

import numpy as np
import torch


class Stream(IntEnum):
    """What the random numbers are for. Changing a value would change the result of every run."""

    WEIGHTS = 1
    ORDER = 2
    ANCHORS = 3
    NOISE = 4
    CONTROL = 5
    VOCABULARY = 6
    MIX = 8
    LAYERS = 9


def numpy_generator(seed: int, stream: Stream, *key: int) -> np.random.Generator:
    """A generator that is independent of those for every other stream and key."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(stream, *key)))


def torch_generator(device: torch.device, seed: int, stream: Stream, *key: int) -> torch.Generator:
    """The same for torch, so that large tensors can be drawn on the device that uses them."""
    torch_seed = int(numpy_generator(seed, stream, *key).integers(2**63))
    return torch.Generator(device).manual_seed(torch_seed)
