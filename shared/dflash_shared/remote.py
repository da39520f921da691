"""Ordinary files and folders at `s3://`, used through a temporary local copy.

A store is read and written in place, and never comes here. boto3 moves these files because it streams
them in parts: an optimiser's state can exceed the 5 GB that one request may carry.
"""

import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from dflash_shared.errors import DFlashError, reason
from dflash_shared.files import LOCK, PARTIAL, is_remote
from dflash_shared.store.location import Location
from dflash_shared.store.locking import store_lock


class Copy:
    """Of one object, or of all below a prefix. Keys are relative to that, and the one object's is empty."""

    def __init__(self, url: str, folder: Path) -> None:
        import boto3

        self.url = url.rstrip("/")
        self._bucket, _, self._prefix = self.url.removeprefix("s3://").partition("/")
        self.path = folder / "copy" / PurePosixPath(self.url).name
        self._synced: dict[str, tuple[int, int]] = {}
        with self._failures("open"):
            self._client = boto3.client("s3", region_name=os.environ.get("AWS_REGION"))

    def remote_keys(self) -> list[str]:
        with self._failures("list"):
            pages = self._client.get_paginator("list_objects_v2").paginate(Bucket=self._bucket, Prefix=self._prefix)
            names = [each["Key"] for page in pages for each in page.get("Contents", ())]
        below = f"{self._prefix}/".lstrip("/")
        keys = [name.removeprefix(below) for name in names if name.startswith(below) and not name.endswith("/")]
        return [""] if self._prefix in names else [key for key in keys if _travels(key)]

    def pull(self, keys: Sequence[str]) -> None:
        self.path.parent.mkdir(exist_ok=True)
        for key in keys:
            (self.path / key).parent.mkdir(parents=True, exist_ok=True)
            with self._failures("read"):
                self._client.download_file(self._bucket, self._name(key), str(self.path / key))
            self._synced[key] = self._state(key)

    def push(self, last: str = "") -> None:
        """Send what changed, ending with the files named `last`, and then delete what is gone."""
        below = (each.relative_to(self.path).as_posix() for each in self.path.rglob("*") if each.is_file())
        keys = [""] if self.path.is_file() else list(filter(_travels, below))
        with self._failures("write"):
            for key in sorted(keys, key=lambda key: PurePosixPath(key).name == last):
                if self._synced.get(key) != (state := self._state(key)):
                    self._client.upload_file(str(self.path / key), self._bucket, self._name(key))
                    self._synced[key] = state
            for key in sorted(set(self._synced) - set(keys), key=lambda key: PurePosixPath(key).name != last):
                self._client.delete_object(Bucket=self._bucket, Key=self._name(key))
                del self._synced[key]

    def _name(self, key: str) -> str:
        return f"{self._prefix}/{key}".strip("/")

    def _state(self, key: str) -> tuple[int, int]:
        status = (self.path / key).stat()
        return status.st_size, status.st_mtime_ns

    @contextmanager
    def _failures(self, verb: str) -> Iterator[None]:
        from boto3.exceptions import Boto3Error
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            yield
        except (Boto3Error, BotoCoreError, ClientError, ValueError) as error:
            raise DFlashError(
                f"cannot {verb} {self.url} ({reason(error)}); check the bucket and the AWS_ settings"
            ) from None


@contextmanager
def empty_copy(url: str) -> Iterator[Copy]:
    """Errors inside the block name the URL, and not the copy."""
    with tempfile.TemporaryDirectory(prefix="dflash-s3-") as folder:
        copy = Copy(url, Path(folder))
        try:
            yield copy
        except DFlashError as error:
            raise DFlashError(str(error).replace(str(copy.path), copy.url)) from None


@contextmanager
def for_reading(path: Path | str, wanted: Callable[[str], bool] = lambda key: True) -> Iterator[Path]:
    if not is_remote(path):
        yield Path(path).expanduser()
        return
    with empty_copy(str(path)) as copy:
        keys = copy.remote_keys()
        if not keys:
            raise DFlashError(f"there is nothing at {path}; check the address")
        copy.pull(list(filter(wanted, keys)))
        yield copy.path


@contextmanager
def for_writing(path: Path | str, *, is_file: bool = False) -> Iterator[tuple[Path, Callable[..., None]]]:
    """Yield a local path and `publish`, which takes `Copy.push`'s argument. No other writer gets in meanwhile."""
    if not is_remote(path):
        yield Path(path).expanduser(), lambda *_: None
        return
    guarded = Location(f"{path}{LOCK}" if is_file else path)
    with store_lock(guarded), empty_copy(str(path)) as copy:
        copy.pull(copy.remote_keys())

        def publish(*arguments: Any) -> None:
            guarded.before_write()
            copy.push(*arguments)

        yield copy.path, publish


def _travels(key: str) -> bool:
    # A key is any text, and must not lead out of the copy.
    return not any(part in ("", "..") or part.endswith((LOCK, PARTIAL)) for part in key.split("/"))
