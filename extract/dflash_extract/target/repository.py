"""The files of a model, in a folder or at one commit of a Hub repository.

transformers takes a failed request for a file's absence, so a moment's outage would leave a target without its
template, a stop token or its adapter. Here the two are told apart.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import huggingface_hub
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError, RepositoryNotFoundError
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME, cached_file

from dflash_shared.errors import DFlashError, reason


class HubFailure(DFlashError):
    """The Hub did not say whether it has a file, or did not deliver it."""

    def __init__(self, model: str, what: str, error: BaseException) -> None:
        cause = next(filter(_is_of_request, _with_causes(error)), error)
        super().__init__(
            f"the Hub did not give {what} of {model} ({reason(cause)}); "
            "check the connection and HF_TOKEN and repeat, or set HF_HUB_OFFLINE=1 if all its files are cached"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """A process pool takes an error that it cannot unpickle for a worker's death."""
        return DFlashError, (str(self),)


@dataclass(frozen=True)
class Repository:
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
                    raise HubFailure(model, name, failure) from None
                if name == CONFIG_NAME:
                    error = failure
        raise error

    def file(self, name: str) -> Path:
        """The local path of a file, which is downloaded if need be."""
        if file := self.optional_file(name):
            return file
        raise FileNotFoundError(f"{self.name} has no {name}")

    def optional_file(self, name: str) -> Path | None:
        found = self._look_up(name)
        return Path(found) if found else None

    def has(self, name: str) -> bool:
        """This downloads nothing."""
        return bool(self._look_up(name, dry_run=True))

    def names(self) -> set[str]:
        """The files at the top level. Offline, they are those in the cache, which is all that an engine sees."""
        if self.revision is None or huggingface_hub.is_offline_mode():
            return set(os.listdir(self.file(CONFIG_NAME).parent))
        try:
            paths = huggingface_hub.list_repo_files(self.name, revision=self.revision)
        except Exception as error:
            raise HubFailure(self.name, "the list of files", error) from None
        return {path for path in paths if "/" not in path}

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
            if _is_not_found(error):
                return None
            raise HubFailure(self.name, name, error) from None


def is_failed_request(error: BaseException) -> bool:
    """Whether a failed request to the Hub lies behind this error of transformers, which wraps it in one of its own."""
    is_unknown_or_private = any(isinstance(cause, RepositoryNotFoundError) for cause in _with_causes(error))
    if huggingface_hub.is_offline_mode() or _is_not_found(error) or is_unknown_or_private:
        return False
    return any(_is_of_request(cause) or isinstance(cause, LocalEntryNotFoundError) for cause in _with_causes(error))


def _is_of_request(error: BaseException) -> bool:
    return isinstance(error, HfHubHTTPError) or type(error).__module__.startswith("httpx")


def _is_not_found(error: BaseException) -> bool:
    """A mirror's 404 lacks the Hub's own headers, so the client gives it no class of its own."""
    return any(isinstance(cause, HfHubHTTPError) and cause.response.status_code == 404 for cause in _with_causes(error))


def _with_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
