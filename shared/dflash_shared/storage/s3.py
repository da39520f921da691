"""Reads, writes, lists and transfers S3 objects. Each request waits out an outage on its own: see `s3_client`.

boto3's managed transfers are not used, because one failed part would end them, and a lost lease would not.
"""

import io
import math
import uuid
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from botocore.exceptions import ClientError

from dflash_shared.errors import accessing
from dflash_shared.storage.local import VersionedFile
from dflash_shared.storage.s3_client import ROUTE, Route, client, code_of, status_of
from dflash_shared.storage.threads import in_threads

PART_BYTES = 32 << 20  # a larger file travels in parts, several at once
# S3 takes 5 GiB in one put, and R2 a little less. Up to here one put is used, since more servers honour its conditions.
MAX_PUT_BYTES = 4 << 30
_MAX_PARTS = 10_000  # S3's limit
_PRECONDITION_FAILED = 412


class Bucket:
    """The bucket that an address names. A *name* is an object's whole key in it.

    `before_write` is called before each attempt at a write, and while its body is sent, and may raise to stop it.
    """

    def __init__(self, url: str, before_write: Callable[[], None]) -> None:
        self.name = url.removeprefix("s3://").partition("/")[0]
        self.client = client(url)
        self._api = self.client.api
        self._before_write = before_write
        self._route: Route | None = None

    def read(self, name: str) -> VersionedFile:
        def attempt() -> VersionedFile:
            try:
                answer = self._api.get_object(Bucket=self.name, Key=name)
            except ClientError as error:
                if code_of(error) == "NoSuchKey":  # any other 404 is a wrong bucket or a wrong server
                    return VersionedFile(None, None)
                raise
            return VersionedFile(answer["Body"].read(), answer["ETag"])

        return self._request("read", name, attempt)

    def write(self, name: str, content: bytes) -> None:
        self._put(name, content)

    def write_fenced(self, name: str, content: bytes, require_owner: Callable[[], None]) -> None:
        """Whatever a later owner writes changes the version that was seen before the check, and so fails this write."""
        version = None  # most objects are new
        while True:
            require_owner()
            if self.write_if(name, content, version):
                return
            head = self._head(name)
            version = head and head["ETag"]

    def write_if(self, name: str, content: bytes, version: object) -> bool:
        """Write an object if it is at `version`, where None means absent. Return whether that was so."""
        conditions = {"IfNoneMatch": "*"} if version is None else {"IfMatch": version}
        return self._put(name, content, **conditions)

    def delete(self, name: str) -> None:
        def delete_object(**arguments: Any) -> None:
            try:
                self._api.delete_object(**arguments)
            except ClientError as error:
                if code_of(error) != "NoSuchKey":  # AWS does not mind a missing object, but GCS does
                    raise

        self._change(name, delete_object)

    def names(self, prefix: str) -> list[str]:
        """List the objects whose names begin with `prefix`."""
        names = []
        arguments = {"Bucket": self.name, "Prefix": prefix}
        while True:
            page = self._request("list", prefix, partial(self._api.list_objects_v2, **arguments))
            names += [entry["Key"] for entry in page.get("Contents", ())]
            if not page.get("IsTruncated"):
                return names
            arguments["ContinuationToken"] = page["NextContinuationToken"]

    def signed_url(self, name: str) -> str:
        """Return an address from which plain HTTP can read an object. It is a secret, so it must not be shown."""
        if self._route is None:
            self._route = self._request("read", name, partial(self._find_route, name))
        url = self._route.url + quote(name)
        signature = self._request("read", name, partial(self.client.signature, url, self._route.region))
        return f"{url}?{signature}"

    def _find_route(self, name: str) -> Route:
        """Return the bucket's own address and region, by asking for one of its objects."""
        try:
            answer = self._api.head_object(Bucket=self.name, Key=name)
        except ClientError as error:
            if status_of(error) not in (403, 404):  # those have reached the bucket, and a read will explain them
                raise
            answer = error.response
        route = answer[ROUTE]
        return Route(route.url.removesuffix(quote(name)), route.region)

    def download(self, name: str, file: Path) -> bool:
        """Copy an object to a file. Return False if it was deleted or replaced meanwhile, which spoils the file."""
        head = self._head(name)
        if head is None:
            return False
        size = head["ContentLength"]

        def read_part(start: int) -> bytes | None:
            last = min(start + PART_BYTES, size) - 1
            answer = self._unless_gone(self._api.get_object, name, Range=f"bytes={start}-{last}", IfMatch=head["ETag"])
            return answer and answer["Body"].read()

        def copy_part(start: int) -> bool:
            content = self._request("read", name, partial(read_part, start))
            if content is None:
                return False
            with accessing("write", file), file.open("r+b") as copy:
                copy.seek(start)
                copy.write(content)
            return True

        with accessing("write", file):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(b"")
        return all(in_threads(copy_part, range(0, size, PART_BYTES)))

    def upload(self, file: Path, name: str) -> None:
        """Copy a file to an object, which appears whole or not at all."""
        size = file.stat().st_size
        if size <= PART_BYTES:
            self.write(name, _read_part(file, 0, size))
        else:
            self._put_in_parts(name, size, partial(_read_part, file))

    def abort_uploads(self, prefix: str) -> None:
        """Drop the parts that killed uploads have left below `prefix`. No listing shows them, but they are paid for."""
        listing = partial(self._api.list_multipart_uploads, Bucket=self.name, Prefix=prefix)
        for upload in self._request("list", prefix, listing).get("Uploads", ()):
            self._change(upload["Key"], self._api.abort_multipart_upload, UploadId=upload["UploadId"])

    def _put(self, name: str, content: bytes, **conditions: Any) -> bool:
        """Return whether the conditions held, and so the object was written."""
        if len(content) > MAX_PUT_BYTES:
            return self._put_in_parts(name, len(content), lambda at, size: content[at : at + size], **conditions)
        return self._change(name, partial(_conditions_held, self._api.put_object), content, **conditions)

    def _put_in_parts(self, name: str, size: int, read_part: Callable[[int, int], bytes], **conditions: Any) -> bool:
        part_bytes = max(PART_BYTES, math.ceil(size / _MAX_PARTS))
        mark = {"upload": uuid.uuid4().hex}
        upload_id = self._change(name, self._api.create_multipart_upload, Metadata=mark)["UploadId"]

        def send_part(number: int) -> dict[str, Any]:
            content = read_part((number - 1) * part_bytes, part_bytes)
            answer = self._change(name, self._api.upload_part, content, UploadId=upload_id, PartNumber=number)
            return {"PartNumber": number, "ETag": answer["ETag"]}

        def complete(**arguments: Any) -> None:
            try:
                self._api.complete_multipart_upload(**arguments)
            except ClientError as error:
                # An earlier attempt may have succeeded, and only its answer have gone missing.
                may_be_done = code_of(error) == "NoSuchUpload" or status_of(error) == _PRECONDITION_FAILED
                if not may_be_done or self._api.head_object(Bucket=self.name, Key=name)["Metadata"] != mark:
                    raise

        parts = list(in_threads(send_part, range(1, math.ceil(size / part_bytes) + 1)))
        upload = {"UploadId": upload_id, "MultipartUpload": {"Parts": parts}}
        is_written = self._change(name, partial(_conditions_held, complete), **upload, **conditions)
        if not is_written:
            self._change(name, self._api.abort_multipart_upload, UploadId=upload_id)
        return is_written

    def _head(self, name: str) -> Any:
        return self._request("read", name, partial(self._unless_gone, self._api.head_object, name))

    def _unless_gone(self, operation: Callable[..., Any], name: str, **arguments: Any) -> Any:
        try:
            return operation(Bucket=self.name, Key=name, **arguments)
        except ClientError as error:
            if status_of(error) in (404, _PRECONDITION_FAILED):
                return None
            raise

    def _change(self, name: str, operation: Callable[..., Any], content: bytes | None = None, **arguments: Any) -> Any:
        def attempt() -> Any:
            self._before_write()
            if content is not None:
                arguments["Body"] = _GuardedBody(content, self._before_write)
            return operation(Bucket=self.name, Key=name, **arguments)

        return self._request("write", name, attempt)

    def _request(self, verb: str, name: str, attempt: Callable[[], Any]) -> Any:
        return self.client.request(verb, f"s3://{self.name}/{name}".rstrip("/"), attempt)


class _GuardedBody(io.BytesIO):
    """A request's body that asks for leave before each piece, so that a writer that wakes late cannot finish it."""

    def __init__(self, content: bytes, guard: Callable[[], None]) -> None:
        super().__init__(content)
        self._guard = guard

    def read(self, size: int | None = -1) -> bytes:
        self._guard()
        return super().read(size)


def _conditions_held(write: Callable[..., Any], **arguments: Any) -> bool:
    try:
        write(**arguments)
    except ClientError as error:
        if status_of(error) == _PRECONDITION_FAILED or (code_of(error) == "NoSuchKey" and "IfMatch" in arguments):
            return False
        raise
    return True


def _read_part(file: Path, start: int, size: int) -> bytes:
    with file.open("rb") as source:
        source.seek(start)
        return source.read(size)
