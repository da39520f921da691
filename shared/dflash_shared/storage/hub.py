"""Reads a store in a dataset on the Hugging Face Hub, at one commit, through the Hub's own client.

Files go through the client's cache, except the shards that are on the Hub's CDN, which are read by ranges. The Hub
limits the requests that *resolve* a file to its address there, so an address is kept until a read from it fails.
"""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import unquote

import huggingface_hub as client
from huggingface_hub import errors, utils

from dflash_shared.errors import AccessError, DFlashError, reason
from dflash_shared.storage.location import Location
from dflash_shared.storage.retry import OUTAGE_SECONDS, waiting, with_retries

_ADDRESS = re.compile(r"hf://datasets/([^/@]+/[^/@]+)(?:@(refs/pr/\d+|[^/]+))?(/.*|)")
_SHARD = re.compile(r"(train|val)/(hidden/\w+|tokens|loss_mask|teacher_\w+|final_hidden)/c/")
_FIXES = {
    errors.OfflineModeIsEnabled: "unset HF_HUB_OFFLINE, or give the folder that `hf download` made",
    errors.RevisionNotFoundError: "check the revision after the @",
    errors.GatedRepoError: "it is gated, so ask for access on its page and run `hf auth login`",
    errors.RepositoryNotFoundError: "check the name, and if the dataset is private run `hf auth login`",
}


class HubLocation(Location):
    def pinned(self) -> "HubLocation":
        """Return this store at the commit that its revision stands for now."""
        if not (parts := _ADDRESS.fullmatch(str(self))):
            raise DFlashError(f"{self} is not a dataset on the Hub; give hf://datasets/OWNER/NAME[@REVISION]")
        if not (manifest := self._call(_resolve, "zarr.json", seconds=1)):  # a mistyped endpoint is no outage
            raise DFlashError(f"there is no store at {self}; check its name, and that its upload has finished")
        return HubLocation(f"hf://datasets/{parts[1]}@{manifest.commit_hash}{parts[3]}")

    def __truediv__(self, name: str) -> "HubLocation":
        return HubLocation(f"{self}/{name}")

    def url_of(self, key: str) -> str | None:
        """Return a shard's address on the CDN, which needs no token, or else the file's copy in the cache."""
        shard = self._call(_resolve, key) if _SHARD.match(key) else None
        if shard and not shard.location.startswith(f"{client.constants.ENDPOINT}/"):
            return shard.location
        return copy.absolute().as_uri() if (copy := self._download(key)) else None

    def read(self, key: str) -> bytes | None:
        with TemporaryDirectory() as scratch:
            copy = self._download(key, scratch if _SHARD.match(key) else None)
            return Location(copy.parent).read(copy.name) if copy else None

    def _download(self, key: str, cache: str | None = None) -> Path | None:
        quietly = partial(client.hf_hub_download, cache_dir=cache, tqdm_class=partial(utils.tqdm, disable=True))
        return (copy := self._call(quietly, key)) and Path(copy)

    def _call(self, request: Callable[..., Any], key: str, seconds: float = OUTAGE_SECONDS) -> Any:
        """Call the client for a file, and return None if it does not exist. seconds: to retry a network error."""

        def timeout_for(error: Any) -> float:
            error = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
            if isinstance(error, errors.HfHubHTTPError):
                return OUTAGE_SECONDS if error.response.status_code in (429, 500, 502, 503, 504) else 0
            return seconds if type(error).__module__.startswith("httpx") else 0

        name, revision, path = _ADDRESS.findall(f"{self}/{key}")[0]
        attempt = partial(request, name, path.strip("/"), repo_type="dataset", revision=unquote(revision) or None)
        waiting.add(attempt)  # the client waits by itself, for as long as a rate limit says
        try:
            return with_retries(attempt, timeout_for, lambda _: "the Hub is busy or failing")
        except errors.RemoteEntryNotFoundError:
            return None
        except Exception as error:  # the client raises its own kinds, and those of its HTTP library
            fix = _FIXES.get(type(error), "check the network, HF_TOKEN and the disks of HF_HOME and TMPDIR")
            raise AccessError(f"cannot read {self}/{key} ({reason(error).partition(' for url')[0]}); {fix}") from None
        finally:
            waiting.remove(attempt)


def _resolve(*path: str, **at: Any) -> Any:
    # By default the client asks for a description of a Xet file, which need not have its address.
    return client.get_hf_file_metadata(client.hf_hub_url(*path, **at), headers={"Accept": "*/*"}, retry_on_errors=True)
