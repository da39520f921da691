"""The optimiser's state as earlier releases saved it under `--fsdp`: a file for each rank, with its slices."""

import math
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor


def is_complete(checkpoint: Path, shard_names: list[str], model_name: str) -> bool:
    """Say whether the slices add up to the weights' sizes. Loading would leave any gap as uninitialised memory."""
    values_held: Counter[str] = Counter()
    for shard_name in shard_names:
        values_held.update(_sizes(checkpoint / shard_name))
    weight_sizes = _sizes(checkpoint / model_name)
    for key, size in values_held.items():
        weight_name, _, _state_name = key.partition("/")
        if size != weight_sizes.get(weight_name):
            return False
    return bool(values_held)


def _sizes(file: Path) -> dict[str, int]:
    """Return the number of values in each tensor of a file. Scalars are left out, since they are not sliced."""
    with safe_open(file, "pt") as tensors:
        names = tensors.keys()
        shapes = {name: tensors.get_slice(name).get_shape() for name in names}
    return {name: math.prod(shape) for name, shape in shapes.items() if shape}


def read(folder: Path) -> dict[str, Tensor]:
    """Join the ranks' slices into whole tensors."""
    import torch.distributed.checkpoint as dcp  # slow to import

    reader = dcp.HuggingFaceStorageReader(str(folder))  # this reader takes safetensors, and never a pickle
    entries: dict[str, Any] = reader.read_metadata().state_dict_metadata
    state = {name: torch.empty(entry.size, dtype=entry.properties.dtype) for name, entry in entries.items()}
    with warnings.catch_warnings():
        # torch warns that it is loading in one process, which is what we ask for.
        warnings.filterwarnings("ignore", "torch.distributed is")
        dcp.load(state, storage_reader=reader, no_dist=True)
    return state
