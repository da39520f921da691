"""A stand-in for the Hub on loopback, which serves one dataset to the real `datasets` and Hub clients."""

import hashlib
import io
import os
import subprocess
import sys
from urllib.parse import parse_qs, unquote, urlsplit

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
            return _download(files[path], headers, commit)
        return 404, {}, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}


def _entries(files):
    folders = {name[:end] for name in files for end, character in enumerate(name) if character == "/"}
    entries = [{"type": "directory", "path": folder, "oid": commit_of(folder)} for folder in sorted(folders)]
    for name, content in sorted(files.items()):
        entries.append({"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()})
    return entries


def _listing(files, folder, recursive):
    below = [entry for entry in _entries(files) if entry["path"].startswith(f"{folder}/".lstrip("/"))]
    return [entry for entry in below if recursive or entry["path"].rpartition("/")[0] == folder]


def _download(content, headers, commit):
    first, _, last = headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
    end = int(last) + 1 if last else None
    status = 206 if "Range" in headers else 200
    return status, content[int(first) : end], {"X-Repo-Commit": commit, "ETag": hashlib.sha1(content).hexdigest()}
