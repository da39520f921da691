"""A checkpoint's files, in a folder or at one commit of a Hub repository, and the fingerprint of its weights.

Two things that the libraries leave open are settled here:
- transformers takes a failed request for a missing file, so a moment's outage would leave a target without its chat
  template, a stop token or its adapter. Here a failed request is an error.
- Loaders disagree on which files hold the weights. transformers takes a distributed checkpoint's shards, else the file
  that `transformers_weights` names, else model.safetensors, else the index. vLLM takes the index, else every
  safetensors file. So a checkpoint must have exactly one set of weights, and that set is fingerprinted.
"""

import fnmatch
import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import huggingface_hub
import torch
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError, RepositoryNotFoundError
from safetensors import safe_open
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from dflash_shared.errors import DFlashError, reason

_SAMPLED = 64  # a fingerprint samples consecutive values, so that it touches few pages of the file
_DISTRIBUTED_SHARDS = "shard-*-model-*-of-*.safetensors"


@dataclass(frozen=True)
class Checkpoint:
    """The files of a model or an adapter. Each is downloaded on first use, and the weights only by `fingerprint`."""

    name: str  # a Hub id, or a folder's absolute path
    revision: str | None  # a commit, or None for a folder

    @classmethod
    def find(cls, model: str, revision: str | None) -> Self:
        """Pin a Hub repository's commit, so that all files are of one version. Raises OSError if there is none."""
        folder = Path(os.path.expanduser(model))
        if folder.is_dir():
            return cls(str(folder.resolve()), None)
        if model.startswith(("/", ".", "~")):  # no Hub id does
            raise FileNotFoundError("there is no such folder")
        error: OSError = FileNotFoundError(f"it has no {CONFIG_NAME}")
        for name in (CONFIG_NAME, ADAPTER_CONFIG_NAME):
            try:
                if file := cached_file(model, name, revision=revision):
                    return cls(model, Path(file).parent.name)  # the Hub's cache names a snapshot after its commit
            except OSError as failure:
                if is_failed_request(failure):
                    raise HubFailure.of(model, name, failure) from None
                if name == CONFIG_NAME:
                    error = failure
        raise error

    def file(self, name: str) -> Path:
        if file := self.optional_file(name):
            return file
        raise FileNotFoundError(f"{self.name} has no {name}")

    def optional_file(self, name: str) -> Path | None:
        found = self._look_up(name)
        return Path(found) if found else None

    def has(self, name: str) -> bool:
        """Whether the file exists. This downloads nothing."""
        return bool(self._look_up(name, dry_run=True))

    @cached_property
    def config_values(self) -> dict[str, Any]:
        values = json.loads(self.file(CONFIG_NAME).read_bytes())
        if "configuration_files" in values:
            raise DFlashError(
                f"{self.name} lets each release of transformers choose among its configuration_files; "
                f"save the one that is meant as {CONFIG_NAME}, without that key"
            )
        return values

    @cached_property
    def weight_files(self) -> set[str]:
        """The file names of the one set of weights. Empty if there is only a config, which is enough for planning."""
        configs = [self.config_values, *(each for each in self.config_values.values() if isinstance(each, dict))]
        entry_files = [config["transformers_weights"] for config in configs if config.get("transformers_weights")]
        entry_files += filter(self.has, (SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME))
        if self.revision is None and (shards := fnmatch.filter(os.listdir(self.name), _DISTRIBUTED_SHARDS)):
            raise DFlashError(
                f"{self.name} has {min(shards)} of a distributed checkpoint, which only transformers would load; "
                "consolidate those shards, or move them away"
            )
        if not entry_files:
            return set()

        first, *others = entry_files
        files = self._files_of(first)
        # An index may list model.safetensors itself.
        if other := next((each for each in others if not self._files_of(each) <= files), None):
            raise DFlashError(
                f"{self.name} names two sets of weights, {first} and {other}, and loaders differ in which they "
                "take; remove the stale one, and check any store that was made from both with `verify --model`"
            )
        if pickles := [name for name in files if not name.endswith(".safetensors")]:
            raise DFlashError(f"{self.name} has weights in {min(pickles)}; give a checkpoint in safetensors")
        return files

    def require_one_set(self, engine: str) -> None:
        """Refuse a checkpoint of which this engine would load other files than `weight_files`."""
        if not self.weight_files or engine != "vllm" or self.has(SAFE_WEIGHTS_INDEX_NAME):
            return
        if self.revision is None or huggingface_hub.is_offline_mode():  # offline, vLLM too sees only the cache
            paths = os.listdir(self.file(CONFIG_NAME).parent)
        else:
            paths = huggingface_hub.list_repo_files(self.name, revision=self.revision)
        found = {path for path in paths if path.endswith(".safetensors") and "/" not in path}
        if strays := found - self.weight_files:
            raise DFlashError(
                f"vLLM would load {min(strays)} of {self.name} on top of {min(self.weight_files)}; "
                "give a folder without it, or use --engine transformers"
            )

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the start, middle and end of every tensor, however they are sharded.

        That tells a fine-tuned model from its base, but it is no checksum.
        """
        samples: dict[str, bytes] = {}
        for file in sorted(self.weight_files or [SAFE_WEIGHTS_NAME]):
            with safe_open(self.file(file), "pt") as tensors:
                for name in tensors.keys():  # noqa: SIM118 (it cannot be iterated)
                    values = tensors.get_tensor(name).flatten()
                    if values.element_size() == 1:  # quantised weights count as their bits
                        values = values.view(torch.uint8)
                    runs = [values[:_SAMPLED], values[len(values) // 2 :][:_SAMPLED], values[-_SAMPLED:]]
                    sample = torch.cat(runs).float().numpy().tobytes()
                    if samples.setdefault(name, sample) != sample:
                        raise DFlashError(
                            f"{self.name} has one {name} in {file} and another in an earlier shard; "
                            "give a checkpoint whose shards are all from one save"
                        )
        return short_hash(samples[name] for name in sorted(samples))

    def _files_of(self, entry_file: str) -> set[str]:
        if not entry_file.endswith(".index.json"):
            return {entry_file}
        return set(json.loads(self.file(entry_file).read_bytes())["weight_map"].values())

    def _look_up(self, name: str, *, dry_run: bool = False) -> Any:
        if self.revision is None:
            file = Path(self.name, name)
            return file if file.is_file() else None
        cached = huggingface_hub.try_to_load_from_cache(self.name, name, revision=self.revision)
        if isinstance(cached, str):
            return cached
        is_known_absent = cached is not None
        if is_known_absent or huggingface_hub.is_offline_mode():
            return None
        try:
            return huggingface_hub.hf_hub_download(self.name, name, revision=self.revision, dry_run=dry_run)
        except Exception as error:  # the Hub's client raises its own kinds, and those of its HTTP library
            if any(map(_is_not_found, _with_causes(error))):
                return None
            raise HubFailure.of(self.name, name, error) from None


def short_hash(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:32]


class HubFailure(DFlashError):
    """The Hub did not say whether it has a file, or did not deliver it."""

    @classmethod
    def of(cls, model: str, what: str, error: BaseException) -> Self:
        cause = next(filter(_is_http_error, _with_causes(error)), error)
        return cls(
            f"the Hub did not give {what} of {model} ({reason(cause)}); "
            "check the connection and HF_TOKEN and repeat, or set HF_HUB_OFFLINE=1 if all its files are cached"
        )


def is_failed_request(error: BaseException) -> bool:
    """Whether a failed request to the Hub lies behind this error of transformers, which wraps it in one of its own."""
    causes = list(_with_causes(error))
    is_absent = any(_is_not_found(cause) or isinstance(cause, RepositoryNotFoundError) for cause in causes)
    if is_absent or huggingface_hub.is_offline_mode():
        return False
    return any(_is_http_error(cause) or isinstance(cause, LocalEntryNotFoundError) for cause in causes)


def _is_http_error(error: BaseException) -> bool:
    return isinstance(error, HfHubHTTPError) or type(error).__module__.startswith("httpx")


def _is_not_found(error: BaseException) -> bool:
    """A mirror's 404 lacks the Hub's own headers, so the client gives it no class of its own."""
    return isinstance(error, HfHubHTTPError) and error.response.status_code == 404


def _with_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
