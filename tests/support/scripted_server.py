"""Runs `generate --server` against an OpenAI-compatible server whose answers a test gives."""

import json
from unittest import mock

from support.helpers import extract, read_lines, write_rows
from support.mocks import serving


def reply(message, top=None, **choice):
    return 200, {"choices": [{"message": message, "finish_reason": "stop"} | choice]} | (top or {})


def echo(request):
    return reply({"content": f"Re: {request['messages'][-1]['content']}"})


def is_greeting(request):
    """The client sends these of its own accord, to try the server."""
    return request["messages"] == [{"role": "user", "content": "Hello"}] and request["max_tokens"] == 1


def generate_through(folder, rows, respond, command=extract, listed=None, metrics=None, **flags):
    """Answer the rows with `respond(request)`. Return the rows written and their requests, or what `command` returns.

    `listed` is the server's entry for its model, and `metrics()` gives the text of its metrics.
    """
    requests = []

    def route(method, path, body, headers):
        if path == "/v1/models":
            return 200, {"data": [listed or {"id": "served"}]}
        if path == "/metrics":
            return (200, metrics()) if metrics else (404, b"")
        assert path == "/v1/chat/completions"
        request = json.loads(body)
        if not is_greeting(request):
            requests.append(request)
        return respond(request)

    data = write_rows(folder / "d.jsonl", rows)
    out = folder / "o.jsonl"
    with serving(route) as url, mock.patch("dflash_extract.generate.client._FIRST_WAIT", 0.001):
        printed = command("generate", **{"model": "target", "server": url, "data": data, "out": out} | flags)
    return (read_lines(out), requests) if command is extract else printed
