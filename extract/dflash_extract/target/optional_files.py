"""Fetching a file that a checkpoint need not have, without taking a failed request for the file's absence.

transformers treats the two alike, so a moment's outage would leave a target without its template or a stop token.
"""

import os
from collections.abc import Iterator
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

from dflash_shared.errors import DFlashError, reason


class HubFailure(DFlashError):
    """The Hub did not say whether it has a file, or did not deliver it."""

    def __init__(self, model: str, what: str, error: BaseException) -> None:
        super().__init__(
            f"the Hub did not give {what} of --model {model} ({reason(error.__cause__ or error)}); "
            "check the connection and HF_TOKEN and repeat, or set HF_HUB_OFFLINE=1 if all its files are cached"
        )


def optional_file(model: str, revision: str | None, name: str) -> Path | None:
    """The local path of this file of a folder or a Hub repository, or None if there is no such file."""
    if os.path.isdir(model):
        file = Path(model, name)
        return file if file.is_file() else None
    cached = huggingface_hub.try_to_load_from_cache(model, name, revision=revision)
    if isinstance(cached, str):
        return Path(cached)
    is_known_absent = cached is not None
    if is_known_absent or huggingface_hub.is_offline_mode():
        return None
    try:
        return Path(huggingface_hub.hf_hub_download(model, name, revision=revision))
    except Exception as error:  # the Hub's client raises its own kinds, and those of its HTTP library
        if _is_not_found(error):
            return None
        raise HubFailure(model, name, error) from None


def is_failed_request(error: BaseException) -> bool:
    """Whether a failed request to the Hub lies behind this error of transformers, which wraps it in one of its own."""
    if huggingface_hub.is_offline_mode() or _is_not_found(error):
        return False
    return any(
        isinstance(cause, HfHubHTTPError | LocalEntryNotFoundError) or type(cause).__module__.startswith("httpx")
        for cause in _with_causes(error)
    )


def _is_not_found(error: BaseException) -> bool:
    """A mirror's 404 lacks the Hub's own headers, so the client gives it no class of its own."""
    return any(isinstance(cause, HfHubHTTPError) and cause.response.status_code == 404 for cause in _with_causes(error))


def _with_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
