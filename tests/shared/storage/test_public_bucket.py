"""Stores in a public bucket. The server is scripted after AWS's rules, which say who gets a 403."""

import os
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

import pytest
import torch

from dflash_shared import open_store
from support.helpers import extract
from support.hub import files_in, ranged
from support.mocks import serving

URL = "s3://public/store"


@pytest.fixture
def bucket(store, monkeypatch):
    files = {f"/public/store/{key}": content for key, content in files_in(store.path).items()}
    bucket = SimpleNamespace(is_public=True, is_listed=True, signed=0)

    def error(status, code):
        return status, f"<Error><Code>{code}</Code></Error>".encode()

    def respond(method, target, body, headers):
        url = urlsplit(target)
        if "Authorization" in headers or "Signature" in url.query:
            bucket.signed += 1
            return error(403, "InvalidAccessKeyId")
        if bucket.is_public and url.path in files:
            return ranged(files[url.path], headers, "")
        if not (bucket.is_public and bucket.is_listed):
            return error(403, "AccessDenied")
        if "list-type" not in url.query:
            return error(404, "NoSuchKey")
        keys = [key for key in map(lambda path: path[8:], files) if key.startswith(parse_qs(url.query)["prefix"][0])]
        entries = "".join(f"<Contents><Key>{key}</Key></Contents>" for key in keys)
        return 200, f"<ListBucketResult>{entries}</ListBucketResult>".encode()

    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    with serving(respond) as url:
        for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
            monkeypatch.setenv(name, os.devnull)
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        yield bucket


def assert_is_read(store):
    assert torch.equal(open_store(URL)[3].hidden, store[3].hidden)
    assert extract.json("info", URL) == extract.json("info", store.path)
    assert "is intact" in extract("verify", URL)


def test_it_needs_no_credentials(bucket, store):
    assert_is_read(store)
    assert not bucket.signed


def test_a_private_bucket_is_not_taken_for_an_empty_one(bucket):
    bucket.is_public = False
    assert "AccessDenied" in extract.refusal("info", URL)
