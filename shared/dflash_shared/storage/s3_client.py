"""The one S3 client, and what becomes of a request that fails.

boto3 finds the credentials, the endpoint, the region and the certificates, from AWS's variables and profiles. Its own
retries are off: they draw on a quota that a few seconds of errors use up. `Client.request` waits for much longer,
except at the start, when a server that does not answer is more likely a mistyped endpoint than an outage.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple, TypeVar

import boto3
import urllib3.exceptions
from botocore import exceptions
from botocore.auth import S3SigV4QueryAuth
from botocore.awsrequest import AWSRequest
from botocore.config import Config
from botocore.httpsession import get_cert_path

from dflash_shared.errors import AccessError, reason
from dflash_shared.storage.outage import Patience, outlast

OUTAGE_SECONDS = 25 * 60.0  # less than other ranks wait for this one
FIRST_CONTACT_SECONDS = 1.0
# Holds the endpoint once it has answered. It is a variable so that a child process, which may start in the middle of
# an outage, knows that too.
ANSWERED = "DFLASH_S3_ANSWERED"
ROUTE = "Route"  # an entry that is added to the answer of each `head_object`

_SIGNATURE_SECONDS = 3600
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
_FAILURES = (exceptions.BotoCoreError, exceptions.ClientError, urllib3.exceptions.HTTPError)
_NOT_IMPLEMENTED = 501
_BUSY_STATUSES = (408, 429)
# What a request gets if it was held up on its way, as by a stopped process, or if it met another for the same object.
_DELAY_CODES = ("RequestTimeout", "RequestTimeTooSkewed", "IncompleteBody", "ConditionalRequestConflict")
_UNNAMED_404 = "404"  # S3 would say what is missing: this answer was cut short, or is a gateway's whose server is down
_EXPIRED_CODES = ("ExpiredToken", "TokenRefreshRequired")

Result = TypeVar("Result")

_making = threading.Lock()


class Route(NamedTuple):
    """Where a request went in the end. If the bucket is not in the region of the settings, boto3 is redirected."""

    url: str
    region: str


class Client:
    """A boto3 client, as `api`, that threads may share. Get it from `client`, and call it through `request`."""

    def __init__(self) -> None:
        session = boto3.Session(region_name=os.environ.get("AWS_REGION") or None)
        self.api: Any = session.client("s3", config=_CONFIG)
        self.api.meta.events.register("after-call.s3.HeadObject", _add_route)
        self._credentials = session.get_credentials()
        self.endpoint: str = self.api.meta.endpoint_url
        profile = session._session.get_scoped_config()
        chosen = os.environ.get("AWS_CA_BUNDLE") or profile.get("ca_bundle") or os.environ.get("REQUESTS_CA_BUNDLE")
        self.certificates: str = os.path.expanduser(get_cert_path(chosen or True))  # the file of those it trusts

    def request(self, verb: str, url: str, attempt: Callable[[], Result]) -> Result:
        """Call `attempt` until it succeeds or is hopeless. `verb` and `url` are for the error, an `AccessError`."""
        with _explaining(verb, url):
            result = outlast(attempt, f"S3 at {self.endpoint}", self._patience_for, _max_attempts())
        self.trust_endpoint()
        return result

    def signature(self, url: str, region: str) -> str:
        """Return the query with which plain HTTP can read `url`. It is a secret, so it must not be shown.

        boto3's `generate_presigned_url` takes twice as long, and signs for the wrong region after a redirect.
        """
        request = AWSRequest("GET", url)
        keys = self._credentials.get_frozen_credentials()  # which renews a role's
        S3SigV4QueryAuth(keys, "s3", region, _SIGNATURE_SECONDS).add_auth(request)
        return request.url.partition("?")[2]

    def trust_endpoint(self) -> None:
        """From now on, take silence for an outage."""
        if not self._has_answered():
            os.environ[ANSWERED] = self.endpoint

    def _has_answered(self) -> bool:
        return os.environ.get(ANSWERED) == self.endpoint

    def _patience_for(self, error: Exception) -> Patience | None:
        status = status_of(error)
        if status in _BUSY_STATUSES or (status >= 500 and status != _NOT_IMPLEMENTED):
            self.trust_endpoint()
        elif not isinstance(error, _NETWORK_ERRORS) and code_of(error) not in (*_DELAY_CODES, _UNNAMED_404):
            return None
        seconds = OUTAGE_SECONDS if self._has_answered() else FIRST_CONTACT_SECONDS
        return Patience(seconds, _cause(error))


def _add_route(http_response: Any, parsed: dict[str, Any], context: dict[str, Any], **_: Any) -> None:
    region = context.get("signing", {}).get("region") or context["client_region"]
    parsed[ROUTE] = Route(http_response.url, region)


def client(url: str) -> Client:
    """Return the client for this process's AWS settings. `url` is only named in an error."""
    settings = frozenset(item for item in os.environ.items() if item[0].startswith("AWS_"))
    with _making, _explaining("open", url):
        try:
            return _client_for(os.getpid(), settings)
        except ValueError as error:  # such as an endpoint that is no address
            raise _access_error("open", url, error) from None


@cache
def _client_for(_process: int, _settings: frozenset[tuple[str, str]]) -> Client:
    """The arguments only key the cache. A forked process must not share its parent's connections."""
    return Client()


def status_of(error: Exception) -> int:
    """Return the HTTP status that an error stands for, or 0 if there was no answer."""
    if isinstance(error, exceptions.ClientError):
        return error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    return 0


def code_of(error: Exception) -> str:
    """Return S3's name for an error, such as `NoSuchKey`, or nothing."""
    if isinstance(error, exceptions.ClientError):
        return error.response.get("Error", {}).get("Code") or ""
    return ""


def _max_attempts() -> int | None:
    attempts = os.environ.get("AWS_MAX_ATTEMPTS", "")
    if attempts.isdecimal():
        return max(1, int(attempts))
    return None


@contextmanager
def _explaining(verb: str, url: str) -> Iterator[None]:
    try:
        yield
    except _FAILURES as error:
        raise _access_error(verb, url, error) from None


def _access_error(verb: str, url: str, error: Exception) -> AccessError:
    cure = "check the bucket and the AWS_ settings"
    if code_of(error) in _EXPIRED_CODES:
        cure = "renew the credentials in the AWS_ settings"
    elif isinstance(error, exceptions.SSLError):
        cure = "check the AWS_ settings, and name a private authority's certificate in AWS_CA_BUNDLE"
    elif status_of(error) >= 500:
        cure = "check the server that the AWS_ settings name"
    return AccessError(f"cannot {verb} {url} ({_cause(error)}); {cure}, then repeat the command")


def _cause(error: Exception) -> str:
    status = status_of(error)
    if not status:
        return reason(error)
    name = code_of(error).removeprefix(str(status))  # an answer without a code gets its status as one
    return f"HTTP {status} {name}".strip()
