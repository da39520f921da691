"""A stand-in for the Hub on loopback, which serves one dataset to the real `datasets` and Hub clients."""

import base64
import hashlib
import io
import json
import math
import os
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest import mock
from urllib.parse import parse_qs, quote, unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq

from support.helpers import ROOT
from support.mocks import serving


def parquet(**columns):
    sink = io.BytesIO()
    pq.write_table(pa.table(columns), sink)
    return sink.getvalue()


def commit_of(revision):
    return hashlib.sha1(revision.encode()).hexdigest()


class HubDataset:
    """`revisions` holds each revision's files, as bytes by path."""

    def __init__(self, name, revisions):
        self.name = name
        self.revisions = revisions

    def output_of(self, program, cache, *words):
        """Run Python code against this Hub. It gets a process, since the client reads its address when imported."""
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        with serving(self._respond) as url:
            environment |= {"HF_ENDPOINT": url, "HF_HOME": str(cache), "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
            command = [sys.executable, "-c", program, *map(str, words)]
            done = subprocess.run(command, env=environment, cwd=ROOT / "tests", capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def _respond(self, method, target, body, headers):
        # As on the Hub, a revision is one part of the path, so its slashes must be quoted.
        url = urlsplit(target)
        parts = [unquote(part) for part in url.path.partition(f"/datasets/{self.name}")[2].split("/")[1:]]
        action, asked, *rest = parts or ["revision", "main"]
        revision = next((each for each in self.revisions if asked in (each, commit_of(each))), None)
        if revision is None:
            return 404, {}, {"X-Error-Code": "RevisionNotFound"}
        files = self.revisions[revision]
        commit = commit_of(revision)
        path = "/".join(rest)

        if action == "revision":
            return 200, {"id": self.name, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        if action == "paths-info":
            return 200, [entry for entry in _entries(files) if entry["path"] in parse_qs(body.decode())["paths"]]
        if action == "tree" and (listing := _listing(files, path, "recursive=true" in url.query.lower())):
            return 200, listing
        if action == "resolve" and path in files:
            return ranged(files[path], headers, commit)
        return 404, {}, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}


def files_in(folder):
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


class StoreHub(HubDataset):
    """Also has what large files need: a CDN on a second port, whose addresses expire, a rate limit, and uploads."""

    def __init__(self, name, revisions):
        super().__init__(name, revisions)
        self.requests = Counter()  # by kind: api, resolver, cdn or 429
        self.bytes_sent = 0
        self.limit = math.inf  # resolver requests in a window, which lasts until a second after its first 429
        self.signature = 0  # raising it makes the CDN's addresses expire
        self.smallest_on_cdn = 0  # a smaller file is served by the Hub itself, as is all JSON
        self.token = None  # if set, the dataset is private
        self.is_gated = False
        self._used, self._window_ends = 0, math.inf
        self._blobs = {}
        self._lock = threading.Lock()

    @contextmanager
    def running(self, home):
        """Point this process's client, and that of its children, at this Hub."""
        from huggingface_hub import constants

        with ExitStack() as stack:
            self.url, self._cdn_url = (stack.enter_context(serving(each)) for each in (self._hub, self._cdn))
            environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
            environment |= {"HF_ENDPOINT": self.url, "HF_HOME": str(home), "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
            stack.enter_context(mock.patch.dict(os.environ, environment, clear=True))
            template = self.url + "/{repo_id}/resolve/{revision}/{filename}"
            values = {"ENDPOINT": self.url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
            values |= {"HF_HOME": str(home), "HF_HUB_CACHE": f"{home}/hub", "HF_TOKEN_PATH": f"{home}/token"}
            stack.enter_context(mock.patch.multiple(constants, HF_HUB_DISABLE_TELEMETRY=True, **values))
            stack.enter_context(mock.patch("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", f"{home}/assets"))
            yield self

    def _hub(self, method, target, body, headers):
        is_resolver = "/resolve/" in target
        with self._lock:
            if time.monotonic() > self._window_ends:
                self._used, self._window_ends = 0, math.inf
            self._used += is_resolver
            if is_resolver and self._used > self.limit:
                self._window_ends = min(self._window_ends, time.monotonic() + 1)
                self.requests["429"] += 1
                return 429, {}, {"RateLimit": '"resolvers";r=0;t=1'}
            self.requests["resolver" if is_resolver else "api"] += 1
        if method in ("POST", "PUT") and "paths-info" not in target:
            return self._upload(urlsplit(target).path, body)
        is_allowed = not self.token or headers.get("Authorization") == f"Bearer {self.token}"
        if not is_allowed or not f"{urlsplit(target).path}/".count(f"/datasets/{self.name}/"):
            return 401, {}, {"X-Error-Code": "GatedRepo" if self.is_gated else "RepoNotFound"}
        status, content, *more = self._respond(method, target, body, headers)
        if is_resolver and status < 300 and not target.endswith(".json") and len(content) >= self.smallest_on_cdn:
            linked = {"X-Linked-Etag": more[0]["ETag"], "X-Linked-Size": len(content)}
            if "xet-fileinfo" in headers.get("Accept", ""):  # the answer has no address then
                return status, content, more[0] | linked
            self._blobs[more[0]["ETag"]] = content
            address = f"{self._cdn_url}/{more[0]['ETag']}?Signature={quote(f'a/{self.signature}', safe='')}"
            return 302, b"", more[0] | linked | {"Location": address}
        self._count(method, content)
        return status, content, *more

    def _cdn(self, method, target, body, headers):
        with self._lock:
            self.requests["cdn"] += 1
        path, _, signature = target[1:].partition("?Signature=a%2F")
        if signature != str(self.signature) or "Authorization" in headers:
            return 403, b""
        answer = ranged(self._blobs[path], headers, "")
        self._count(method, answer[1])
        return answer

    def _count(self, method, content):
        with self._lock:
            self.bytes_sent += len(content) if method == "GET" and isinstance(content, bytes) else 0

    def _upload(self, path, body):
        """Take `hf upload`, with JSON as regular files and the rest through Git LFS."""
        if path.startswith("/lfs/"):
            self._blobs[path.removeprefix("/lfs/")] = body
            return 200, {}
        if "/commit/" in path:
            for entry in map(json.loads, body.splitlines()):
                file = entry["value"]
                if entry["key"] != "header":
                    content = self._blobs[file["oid"]] if "oid" in file else base64.b64decode(file["content"])
                    self.revisions["main"][file["path"]] = content
            commit = commit_of("main")
            return 200, {"commitOid": commit, "commitUrl": f"{self.url}/datasets/{self.name}/commit/{commit}"}
        request = json.loads(body)
        if "/preupload/" in path:
            modes = {each["path"]: "regular" if each["path"].endswith(".json") else "lfs" for each in request["files"]}
            return 200, {"files": [{"path": key, "uploadMode": modes[key], "shouldIgnore": False} for key in modes]}
        if path.endswith("/batch"):
            wanted = request["objects"]
            uploads = [each | {"actions": {"upload": {"href": f"{self.url}/lfs/{each['oid']}"}}} for each in wanted]
            return 200, {"transfer": "basic", "objects": uploads}
        return 200, {"url": f"{self.url}/datasets/{self.name}"}


def _entries(files):
    folders = {name[:end] for name in files for end, character in enumerate(name) if character == "/"}
    entries = [{"type": "directory", "path": folder, "oid": commit_of(folder)} for folder in sorted(folders)]
    for name, content in sorted(files.items()):
        entries.append({"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()})
    return entries


def _listing(files, folder, recursive):
    below = [entry for entry in _entries(files) if entry["path"].startswith(f"{folder}/".lstrip("/"))]
    return [entry for entry in below if recursive or entry["path"].rpartition("/")[0] == folder]


def ranged(content, headers, commit):
    first, _, last = headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
    span = range(len(content))[slice(int(first), int(last) + 1 if last else None) if first else slice(-int(last), None)]
    about = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(content).hexdigest()}
    if "Range" not in headers:
        return 200, content, about
    return (
        206,
        content[span.start : span.stop],
        about | {"Content-Range": f"bytes {span.start}-{span.stop - 1}/{len(content)}"},
    )
