"""Reads, writes, lists and transfers S3 objects. Every request waits out an outage on its own.

boto3 finds the credentials, the endpoint, the region and the certificates in AWS's variables and profiles. Its own
retries are off, because they draw on a quota that a few seconds of errors use up.

boto3's managed transfers and obstore would be shorter, but one failed part ends their upload, and a lost lease does
not. obstore also cannot follow a bucket to another region, or abort the uploads that a killed process left.
"""

import io
import math
import os
import threading
import uuid
from collections.abc import Callable, Container
from functools import cache, partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

import boto3
import urllib3.exceptions
from botocore import UNSIGNED, exceptions
from botocore.auth import S3SigV4QueryAuth
from botocore.awsrequest import AWSRequest
from botocore.config import Config
from botocore.httpsession import get_cert_path

from dflash_shared.errors import AccessError, accessing, reason, require_fits
from dflash_shared.storage.retry import OUTAGE_SECONDS, Result, in_threads, with_retries

_FIRST_CONTACT_SECONDS = 1.0  # an endpoint that has never answered is more likely mistyped than down
# This variable holds the endpoint once it has answered, so that a child process that starts in an outage knows that.
ANSWERED = "DFLASH_S3_ANSWERED"

PART_BYTES = 32 << 20  # a larger file is transferred in parts, several at once
MAX_PUT_BYTES = 4 << 30  # S3 takes 5 GiB in one put, and R2 a little less

_CONFIG = Config(
    retries={"total_max_attempts": 1},
    connect_timeout=10,
    read_timeout=60,
    max_pool_connections=64,
    # By default every request gets checksum headers that GCS and others refuse. The signature covers the body instead.
    request_checksum_calculation="when_required",
    response_checksum_validation="when_required",
)
_NETWORK_ERRORS = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    exceptions.CredentialRetrievalError,  # while renewing them
    urllib3.exceptions.HTTPError,
)
# A request gets these if it was delayed, as by a suspended process, or if it raced another for the same object.
# S3's own 404 says what is missing, so a bare one was truncated, or comes from a gateway whose server is down.
_TEMPORARY_CODES = ("RequestTimeout", "RequestTimeTooSkewed", "IncompleteBody", "ConditionalRequestConflict", "404")

_connecting = threading.Lock()
_access: dict[object, tuple[bool, bool]] = {}  # by settings and bucket: whether it is read unsigned, and can be listed


class Bucket:
    """The bucket of an `s3://` URL. A *name* is an object's full key in it. Any failure raises `AccessError`.

    `before_write` is called before each attempt at a write, and while its body is sent, and may raise to stop it.
    """

    def __init__(self, url: str, before_write: Callable[[], None]) -> None:
        self.name = url.removeprefix("s3://").partition("/")[0]
        self._before_write = before_write
        self._route: tuple[str, str] | None = None
        settings = frozenset(item for item in os.environ.items() if item[0].startswith("AWS_"))
        self._key = settings, self.name
        is_unsigned, self._is_listed = _access.get(self._key, (False, True))
        try:
            with _connecting:
                self.api, self._credentials, self.ca_bundle = _connect(os.getpid(), settings, is_unsigned)
        except (exceptions.BotoCoreError, exceptions.ClientError, ValueError) as error:  # a bad profile or endpoint
            raise _access_error("open", url, error) from None

    def find_access(self, name: str) -> None:
        """Tell later `Bucket`s how this object can be read. A public one may refuse another provider's credentials."""
        for is_unsigned in (False, True):
            api = _connect(os.getpid(), self._key[0], is_unsigned)[0]
            if self._request("read", api.get_object, Key=name, ignore=[400, 401, 403, "NoSuchKey"]):
                listing = self._request("list", api.list_objects_v2, Prefix=name, ignore=[401, 403])
                _access[self._key] = is_unsigned, listing is not None
                return

    def read(self, name: str) -> tuple[bytes | None, str | None]:
        """Return an object's content and ETag, or None for both. Any other 404 means a wrong bucket or server."""
        missing = ["NoSuchKey"] if self._is_listed else ["NoSuchKey", "AccessDenied"]  # S3 hides it from such readers
        answer = self._request("read", self.api.get_object, Key=name, ignore=missing)
        return (answer["Body"], answer["ETag"]) if answer else (None, None)

    def write(self, name: str, content: bytes, **conditions: Any) -> bool:
        """Write an object, and return True unless one of boto3's `conditions` failed. Only small ones have those."""
        if len(content) > MAX_PUT_BYTES and not conditions:
            self._write_in_parts(name, len(content), lambda at, size: content[at : at + size])
            return True
        ignore = (412, "NoSuchKey") if conditions else ()
        return bool(self._request("write", self.api.put_object, content, Key=name, ignore=ignore, **conditions))

    def delete(self, name: str) -> None:
        self._request("write", self.api.delete_object, Key=name, ignore=["NoSuchKey"])  # only GCS minds a missing one

    def names(self, prefix: str) -> list[str]:
        """List the objects whose names begin with `prefix`."""
        names = []
        next_page: dict[str, Any] = {}
        while True:
            page = self._request("list", self.api.list_objects_v2, Prefix=prefix, **next_page)
            names += [entry["Key"] for entry in page.get("Contents", ())]
            if not page.get("IsTruncated"):
                return names
            next_page = {"ContinuationToken": page["NextContinuationToken"]}

    def download(self, name: str, file: Path) -> bool:
        """Copy an object to a file. Return False if it was deleted or replaced meanwhile, which spoils the file."""
        metadata = self._request("read", self.api.head_object, Key=name, ignore=[404])
        if metadata is None:
            return False
        size = metadata["ContentLength"]

        def copy_part(start: int) -> bool:
            part = {"Range": f"bytes={start}-{min(start + PART_BYTES, size) - 1}", "IfMatch": metadata["ETag"]}
            answer = self._request("read", self.api.get_object, Key=name, ignore=[404, 412], **part)
            if answer is None:
                return False
            with accessing("write", file), file.open("r+b") as copy:
                copy.seek(start)
                copy.write(answer["Body"])
            return True

        with accessing("write", file):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(b"")
        return all(in_threads(copy_part, range(0, size, PART_BYTES)))

    def upload(self, file: Path, name: str) -> None:
        """Copy a file to an object, atomically."""

        def read_part(start: int, size: int) -> bytes:
            with file.open("rb") as source:
                source.seek(start)
                return source.read(size)

        size = file.stat().st_size
        if size <= PART_BYTES:
            self.write(name, read_part(0, size))
        else:
            self._write_in_parts(name, size, read_part)

    def abort_uploads(self, prefix: str) -> None:
        """Delete the parts that killed uploads left below `prefix`. No listing shows them, but they are billed."""
        for upload in self._request("list", self.api.list_multipart_uploads, Prefix=prefix).get("Uploads", ()):
            self._request("write", self.api.abort_multipart_upload, Key=upload["Key"], UploadId=upload["UploadId"])

    def presigned_url(self, name: str) -> str:
        """Return a URL from which plain HTTP can read an object. It is a secret, so it must not be shown.

        boto3's `generate_presigned_url` takes twice as long, and signs for the wrong region after a redirect.
        """
        if self._route is None:
            self._route = self._retried("read", name, partial(self._find_route, name))
        bucket_url, region = self._route
        if self._credentials is None:
            return bucket_url + quote(name)
        keys = self._retried("read", name, lambda: self._credentials.get_frozen_credentials())  # it renews a role's
        request = AWSRequest("GET", bucket_url + quote(name))
        S3SigV4QueryAuth(keys, "s3", region, expires=3600).add_auth(request)
        return request.url

    def trust_endpoint(self) -> None:
        """From now on, treat a server that does not answer as an outage, and wait for it."""
        if os.environ.get(ANSWERED) != self.api.meta.endpoint_url:
            os.environ[ANSWERED] = self.api.meta.endpoint_url

    def _find_route(self, name: str) -> tuple[str, str]:
        """Return the bucket's URL and region. boto3 is redirected to them if the settings name another region."""
        try:
            answer = self.api.head_object(Bucket=self.name, Key=name)
        except exceptions.ClientError as error:
            status, _ = _status_and_code(error)
            if status not in (403, 404):  # those have reached the bucket, and a read will explain them
                raise
            answer = error.response
        return answer["Url"].removesuffix(quote(name)), answer["Region"]

    def _write_in_parts(self, name: str, size: int, read_part: Callable[[int, int], bytes]) -> None:
        request = partial(self._request, "write", Key=name)
        part_bytes = max(PART_BYTES, math.ceil(size / 10_000))  # S3 takes no more parts
        marker = {"upload": uuid.uuid4().hex}
        upload_id = request(self.api.create_multipart_upload, Metadata=marker)["UploadId"]

        def send_part(number: int) -> dict[str, Any]:
            content = read_part((number - 1) * part_bytes, part_bytes)
            answer = request(self.api.upload_part, content, UploadId=upload_id, PartNumber=number)
            return {"PartNumber": number, "ETag": answer["ETag"]}

        parts = list(in_threads(send_part, range(1, math.ceil(size / part_bytes) + 1)))
        complete = partial(self.api.complete_multipart_upload, UploadId=upload_id, MultipartUpload={"Parts": parts})
        if not request(complete, ignore=["NoSuchKey", "NoSuchUpload"]):
            # A retry also fails if an earlier attempt succeeded and only its answer was lost.
            metadata = self._request("read", self.api.head_object, Key=name, ignore=[404])
            if not metadata or metadata["Metadata"] != marker:
                raise AccessError(f"cannot write s3://{self.name}/{name} (its upload was aborted); repeat the command")

    def _request(
        self,
        verb: str,
        operation: Callable[..., Any],
        content: bytes | None = None,
        *,
        ignore: Container[int | str] = (),
        **arguments: Any,
    ) -> Any:
        """Call a boto3 operation. Return its answer, or None for an HTTP status or an error code in `ignore`."""

        def attempt() -> Any:
            if verb == "write":
                self._before_write()
            body = {} if content is None else {"Body": _GuardedBody(content, self._before_write)}
            try:
                answer = operation(Bucket=self.name, **arguments, **body)
            except exceptions.ClientError as error:
                if any(each in ignore for each in _status_and_code(error)):
                    return None
                raise
            if "Body" in answer:
                require_fits(f"s3://{self.name}/{arguments['Key']}", answer.get("ContentLength", 0))
                answer["Body"] = answer["Body"].read()  # here, so that a truncated download is retried too
            return answer

        return self._retried(verb, arguments.get("Key") or arguments.get("Prefix", ""), attempt)

    def _retried(self, verb: str, name: str, attempt: Callable[[], Result]) -> Result:
        endpoint = self.api.meta.endpoint_url

        def timeout_for(error: Exception) -> float:
            status, code = _status_and_code(error)
            if status in (408, 429) or (status >= 500 and status != 501):  # busy, but not "Not Implemented"
                self.trust_endpoint()
            elif not isinstance(error, _NETWORK_ERRORS) and code not in _TEMPORARY_CODES:
                return 0
            return OUTAGE_SECONDS if os.environ.get(ANSWERED) == endpoint else _FIRST_CONTACT_SECONDS

        max_attempts = os.environ.get("AWS_MAX_ATTEMPTS", "")
        limit = int(max_attempts) if max_attempts.isdecimal() else math.inf
        try:
            result = with_retries(attempt, timeout_for, lambda e: f"S3 at {endpoint} is failing ({_cause(e)})", limit)
        except (exceptions.BotoCoreError, exceptions.ClientError, urllib3.exceptions.HTTPError) as error:
            raise _access_error(verb, f"s3://{self.name}/{name}".rstrip("/"), error) from None
        self.trust_endpoint()
        return result


class _GuardedBody(io.BytesIO):
    """An upload body that checks the lease before each chunk, so that a suspended writer cannot finish it later."""

    def __init__(self, content: bytes, guard: Callable[[], None]) -> None:
        super().__init__(content)
        self._guard = guard

    def read(self, size: int | None = -1) -> bytes:
        self._guard()
        return super().read(size)


@cache
def _connect(_process_id: int, _settings: frozenset[tuple[str, str]], is_unsigned: bool) -> tuple[Any, Any, str]:
    """Return a boto3 client that threads may share, its credentials, and the file of the certificates that it trusts.

    The first two arguments only key the cache. A forked process must not share its parent's connections.
    """

    def add_route(http_response: Any, parsed: dict[str, Any], context: dict[str, Any], **_: Any) -> None:
        parsed["Url"] = http_response.url
        parsed["Region"] = context.get("signing", {}).get("region") or context["client_region"]

    session = boto3.Session(region_name=os.environ.get("AWS_REGION") or None)
    credentials = None if is_unsigned else session.get_credentials()
    api = session.client("s3", config=_CONFIG if credentials else _CONFIG.merge(Config(signature_version=UNSIGNED)))
    api.meta.events.register("after-call.s3.HeadObject", add_route)
    profile = session._session.get_scoped_config()
    ca_bundle = os.environ.get("AWS_CA_BUNDLE") or profile.get("ca_bundle") or os.environ.get("REQUESTS_CA_BUNDLE")
    return api, credentials, os.path.expanduser(get_cert_path(ca_bundle or True))


def _status_and_code(error: Exception) -> tuple[int, str]:
    """Return the HTTP status, or 0 if there was no answer, and S3's name for the error, such as `NoSuchKey`."""
    response = error.response if isinstance(error, exceptions.ClientError) else {}
    return response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0), response.get("Error", {}).get("Code") or ""


def _cause(error: Exception) -> str:
    status, code = _status_and_code(error)
    return f"HTTP {status} {code.removeprefix(str(status))}".strip() if status else reason(error)


def _access_error(verb: str, url: str, error: Exception) -> AccessError:
    fix = "check the bucket, and the server and credentials in the AWS_ settings"
    if isinstance(error, exceptions.SSLError):
        fix = "check the AWS_ settings, and name a private authority's certificate in AWS_CA_BUNDLE"
    return AccessError(f"cannot {verb} {url} ({_cause(error)}); {fix}, then repeat the command")
