"""Folders served as the Hub's model repositories to the real client, with no socket."""

import hashlib
import importlib

import huggingface_hub
from huggingface_hub.utils import _http

COMMIT = "a" * 40


def commit_of(revision):
    if revision == "main":
        return COMMIT
    return revision if len(revision) == 40 else hashlib.sha1(revision.encode()).hexdigest()


def serve_as_hub(folders, cache, monkeypatch):
    """`folders` is by ID or ID@BRANCH. Returns a set, and the files that are added to it get a 503."""
    failing = set()
    http = importlib.import_module(type(huggingface_hub.get_session()).__module__.split(".")[0])
    snapshots = {}
    for address, folder in folders.items():
        name, _, branch = address.partition("@")
        snapshots[name, commit_of(branch or "main")] = folder

    def respond(request):
        owner, name, *rest = request.url.path.removeprefix("/api/models").strip("/").split("/")
        action, revision, *path = rest or ["revision", "main"]
        commit = commit_of(revision)
        folder = snapshots.get((f"{owner}/{name}", commit))
        if folder is None:
            return http.Response(404, headers={"X-Error-Code": "RepoNotFound"})
        if action == "revision":
            return http.Response(200, json={"id": f"{owner}/{name}", "sha": commit})
        if action == "tree" and not path:
            files = [{"type": "file", "path": file.name, "size": 1, "oid": commit} for file in folder.iterdir()]
            return http.Response(200, json=files)

        file = folder.joinpath(*path)
        headers = {"X-Repo-Commit": commit}
        if file.name in failing:
            return http.Response(503)
        if not file.is_file() and file.suffix == ".jinja":  # as a mirror answers
            return http.Response(404)
        if not file.is_file():
            return http.Response(404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        content = file.read_bytes()
        return http.Response(200, headers=headers | {"ETag": hashlib.sha1(content).hexdigest()}, content=content)

    monkeypatch.setattr(_http, "_GLOBAL_CLIENT", http.Client(transport=http.MockTransport(respond)))
    monkeypatch.setattr(_http.time, "sleep", lambda _: None)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache))
    return failing
