"""Which files hold a checkpoint's weights, and the fingerprint that identifies them.

Loaders disagree where there is a choice. transformers takes a distributed checkpoint's shards, else the file that the
config's `transformers_weights` names, else model.safetensors, else the index. vLLM takes the index, else every
safetensors file. So a checkpoint must leave no choice: it has one set of weights, and that set is fingerprinted.

Only a few values of each tensor are hashed. That tells a fine-tuned model from its base, but it is no checksum.
"""

import hashlib
import json
import os
from collections.abc import Iterable
from fnmatch import filter as matching
from functools import cached_property
from typing import Any

import torch
from safetensors import safe_open
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from dflash_extract.target.repository import Repository
from dflash_shared.errors import DFlashError

_RUN_LENGTH = 64  # values are sampled in runs, so that a sample touches few pages of the file
_DISTRIBUTED_SHARDS = "shard-*-model-*-of-*.safetensors"


class Checkpoint:
    """A whole model's config and weights. Only `fingerprint` downloads the weights."""

    def __init__(self, repository: Repository) -> None:
        self.repository = repository
        self.config_values: dict[str, Any] = json.loads(repository.file(CONFIG_NAME).read_bytes())
        if "configuration_files" in self.config_values:
            raise DFlashError(
                f"{repository.name} lets each release of transformers choose among its configuration_files; "
                f"save the one that is meant as {CONFIG_NAME}, without that key"
            )

    @cached_property
    def weight_files(self) -> set[str]:
        """The names of the one set's files. It is empty if there is only a config, which is enough for planning."""
        repository = self.repository
        configs = [self.config_values, *(each for each in self.config_values.values() if isinstance(each, dict))]
        entry_files = [config["transformers_weights"] for config in configs if config.get("transformers_weights")]
        entry_files += filter(repository.has, (SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME))
        if repository.revision is None and (shards := matching(os.listdir(repository.name), _DISTRIBUTED_SHARDS)):
            raise DFlashError(
                f"{repository.name} has {min(shards)} of a distributed checkpoint, which only transformers would load; "
                "consolidate those shards, or move them away"
            )
        if not entry_files:
            return set()

        first, *others = entry_files
        files = self._files_of(first)
        # An index may list model.safetensors itself.
        if other := next((each for each in others if not self._files_of(each) <= files), None):
            # transformers deletes the shards that it saves over, but not their index.
            if first == SAFE_WEIGHTS_INDEX_NAME and not any(map(repository.has, files)):
                raise DFlashError(f"{repository.name} has {other} beside an index without shards; remove {first}")
            raise DFlashError(
                f"{repository.name} has two sets of weights, {first} and {other}, and loaders differ in which they "
                "take; give a folder with only the one that is meant, and check any store that was made from both "
                "with `verify --model`"
            )
        if pickles := [name for name in files if not name.endswith(".safetensors")]:
            raise DFlashError(f"{repository.name} has weights in {min(pickles)}; give a checkpoint in safetensors")
        return files

    def require_one_set(self, engine: str) -> None:
        """Refuse a checkpoint of which this engine would load other files than `weight_files`."""
        if not self.weight_files or engine != "vllm" or self.repository.has(SAFE_WEIGHTS_INDEX_NAME):
            return
        found = set(matching(self.repository.names(), "*.safetensors"))
        if strays := found - self.weight_files:
            raise DFlashError(
                f"vLLM would load {min(strays)} of {self.repository.name} on top of {min(self.weight_files)}; "
                "give a folder without it, or use --engine transformers"
            )

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the start, middle and end of every tensor, however they are sharded."""
        samples: dict[str, bytes] = {}
        for file in sorted(self.weight_files or [SAFE_WEIGHTS_NAME]):
            with safe_open(self.repository.file(file), "pt") as tensors:
                for name in tensors.keys():  # noqa: SIM118 (it cannot be iterated)
                    sample = _sample_bytes(tensors.get_tensor(name))
                    if samples.setdefault(name, sample) != sample:
                        raise DFlashError(
                            f"{self.repository.name} has one {name} in {file} and another in an earlier shard; "
                            "give a checkpoint whose shards are all from one save"
                        )
        return short_hash(samples[name] for name in sorted(samples))

    def _files_of(self, entry_file: str) -> set[str]:
        if not entry_file.endswith(".index.json"):
            return {entry_file}
        return set(json.loads(self.repository.file(entry_file).read_bytes())["weight_map"].values())


def short_hash(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:32]


def _sample_bytes(tensor: torch.Tensor) -> bytes:
    values = tensor.flatten()
    if values.element_size() == 1:  # quantised weights count as their bits
        values = values.view(torch.uint8)
    middle = len(values) // 2
    sample = torch.cat([values[:_RUN_LENGTH], values[middle : middle + _RUN_LENGTH], values[-_RUN_LENGTH:]])
    return sample.float().numpy().tobytes()
