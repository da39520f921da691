"""`generate --server` against scripted servers, for what llama.cpp with a small model does not do."""

import itertools
import json
import socket
import subprocess
import threading
import time
from functools import partial

import pytest

from support.helpers import arguments, chat, extract, read_lines, write_rows
from support.mocks import serving
from support.processes import BIN
from support.scripted_server import echo, generate_through, is_greeting, reply
from support.templates import CONVERSATIONS, Masker, answers, model_with, said, user


@pytest.fixture(autouse=True)
def short_first_contact(monkeypatch):
    """test_client.py checks the real one."""
    monkeypatch.setattr("dflash_extract.generate.client._FIRST_CONTACT_SECONDS", 0.1)


@pytest.fixture
def generate(tmp_path):
    return partial(generate_through, tmp_path)


def test_each_turn_follows_the_new_answers_before_it_with_their_reasoning(generate):
    def thinker(request):
        return reply({"content": f"a{len(request['messages'])}", "reasoning": "Hm."})

    options = {"temperature": 0.7, "top_k": 20, "chat_template_kwargs": '{"enable_thinking": true}'}
    (row,), (first, second) = generate([chat("q", "old", "r")], thinker, **options)
    assert second["messages"] == [user("q"), said("a1") | {"reasoning_content": "Hm."}, user("r")]
    assert [(m["content"], m["reasoning_content"]) for m in row["messages"][1::2]] == [("a1", "Hm."), ("a3", "Hm.")]
    assert first["model"] == row["sampling"]["served_as"] == "served" and first["seed"] != second["seed"]
    for name, value in {"temperature": 0.7, "top_k": 20, "chat_template_kwargs": {"enable_thinking": True}}.items():
        assert first[name] == row["sampling"][name] == value
    assert "--temperature 0.7 (now 0.0)" in generate([chat("q", "old", "r")], thinker, extract.refusal)
    assert "another prompt than" in generate([chat("other")], thinker, extract.refusal, **options)


@pytest.mark.parametrize(
    "fields",
    [{"token_ids": [7, 2], "top": {"prompt_token_ids": [5]}}, {"response_token_ids": [7, 2], "prompt_token_ids": [5]}],
    ids=["vllm", "sglang"],
)
def test_an_engines_token_ids_become_the_document(generate, target, fields):
    (row,), _ = generate([chat("q")], lambda _: reply({"content": "$"}, **fields))
    (document,) = Masker(target).encode(row).documents
    assert (document.ids.tolist(), document.mask.tolist()) == ([5, 7, 2], [False, True, True])


@pytest.mark.parametrize("city", ["Oslo", "Rome"])
def test_recorded_results_follow_only_the_calls_that_they_answer(generate, city, tmp_path):
    call = {"id": "new", "type": "function", "function": {"name": "weather", "arguments": json.dumps({"city": city})}}

    def caller(request):
        return echo(request) if len(request["messages"]) > 1 else reply({"content": None, "tool_calls": [call]})

    (row,), (_, second, _) = generate([CONVERSATIONS["tools"]], caller)
    _, asked, result = second["messages"]
    assert "Oslo" in asked["tool_calls"][0]["function"]["arguments"] and second["tools"] == row["tools"]
    assert result["tool_call_id"] == asked["tool_calls"][0]["id"]
    first, *others = answers(Masker(model_with("qwen2_5", tmp_path / "m"))(row))
    assert city in first and others == ["Re: Cold<|im_end|>", "Re: Ta<|im_end|>"]


def test_requests_overlap_up_to_the_bound_and_rows_end_in_order(generate):
    lock = threading.Lock()
    active = set()
    peaks = []

    def slow(request):
        if is_greeting(request):
            return echo(request)
        number = int(request["messages"][0]["content"])
        with lock:
            active.add(number)
            peaks.append(len(active))
        time.sleep(0.4 if number == 0 else 0.1)
        with lock:
            active.remove(number)
        return echo(request)

    rows, _ = generate([chat(str(n)) for n in range(9)], slow, concurrency=3)
    assert max(peaks) == 3
    assert [row["messages"][1]["content"] for row in rows] == [f"Re: {n}" for n in range(9)]


def test_a_busy_server_is_asked_again_and_a_strict_one_without_extras(generate):
    script = [(429, {}, {"Retry-After": 0}), (503, b"loading"), *[(500, b"")] * 4]

    def moody(request):
        unknown = sorted(set(request) - {"model", "messages", "max_tokens", "temperature", "top_p", "seed"})
        if script:
            return script.pop(0)
        if unknown:
            return 400, {"error": f"unknown: {unknown[0]}"}
        return echo(request)

    (row,), _ = generate([chat("q")], moody)
    assert row["messages"][1]["content"] == "Re: q" and not script


@pytest.mark.parametrize(
    "failure", [(504, b""), (200, b"<html>"), reply({"content": "Half an"}, finish_reason="abort")]
)
def test_a_prompt_that_always_fails_costs_only_itself(generate, failure):
    prompts = [chat(str(n)) for n in range(10)]
    rows, _ = generate(prompts, lambda request: failure if request["messages"][0]["content"] == "0" else echo(request))
    assert [row["origin"]["index"] for row in rows] == list(range(1, 10))


def test_examples_stay_and_two_answers_in_a_row_become_one(generate):
    messages = [user("example"), said("given") | {"weight": 0}, user("q"), said("one"), said("two"), user("r")]
    (row,), _ = generate([{"messages": messages}], echo)
    assert [each["content"] for each in row["messages"]] == ["example", "given", "q", "Re: q", "r", "Re: r"]
    assert row["messages"][1]["weight"] == 0


def test_each_of_the_users_turns_is_answered_in_order(generate):
    (row,), requests = generate([{"system": "s", "turns": ["a", "b", "c"]}], echo)
    assert [each["content"] for each in row["messages"]] == ["s", "a", "Re: a", "b", "Re: b", "c", "Re: c"]
    assert [len(request["messages"]) for request in requests] == [2, 4, 6]
    assert "another prompt than" in generate([{"system": "s", "turns": ["a", "b", "d"]}], echo, extract.refusal)


def test_a_batch_log_is_answered_and_what_is_not_read_is_named(generate, target, tmp_path):
    rows = [{"hint": "Be kind.", "body": chat("q", "old", "r")}]
    run = partial(generate, rows, echo, extract.notes, columns="messages=body.messages")
    assert "hint" in run()
    assert "hint" not in run(ignore_columns="hint")
    (row,) = read_lines(tmp_path / "o.jsonl")
    assert [each["content"] for each in row["messages"]] == ["q", "Re: q", "r", "Re: r"]
    assert not extract.json("preview", model=target, data=tmp_path / "o.jsonl")["remarks"]


def test_a_refused_prompt_is_listed_and_tried_again_by_a_rerun(generate, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "dummy-secret")

    def picky(request):
        return (400, {"message": "no, dummy-secret"}) if request["messages"][0]["content"] == "3" else echo(request)

    prompts = [chat(str(n)) for n in range(12)]
    listing = tmp_path / "bad.jsonl"
    rows, _ = generate(prompts, picky, unusable_list=listing)
    assert len(rows) == 11 and [(each["line"], each["detail"]) for each in read_lines(listing)] == [(4, "no, ***")]
    rows, requests = generate(prompts, echo)
    assert [row["origin"]["index"] for row in rows] == list(range(12)) and len(requests) == 1


def test_a_value_that_is_not_finite_is_sent_and_written_as_valid_json_and_resumes(generate, tmp_path):
    rows = [chat("q") | {"chat_template_kwargs": {"effort": float("nan")}}]
    (row,), (request,) = generate(rows, echo)
    assert row["chat_template_kwargs"] == request["chat_template_kwargs"] == {"effort": None}
    assert generate(rows, echo) == ([row], [])


@pytest.mark.parametrize(("hard_limit", "overlap"), [(200, 100), (80, 16)])
@pytest.mark.slow
def test_more_requests_than_the_limit_on_open_files_allows(hard_limit, overlap, tmp_path):
    together = threading.Barrier(overlap, timeout=120)
    arrivals = itertools.count()

    def respond(method, path, body, headers):
        if method == "GET":
            return 404, b""
        if not is_greeting(json.loads(body)) and next(arrivals) < overlap:
            together.wait()
        return echo(json.loads(body))

    data = write_rows(tmp_path / "d.jsonl", [chat(str(n)) for n in range(100)])
    limited = f'ulimit -Sn 80 && ulimit -Hn {hard_limit} && exec "$@"'
    with serving(respond) as url:
        flags = {"model": "m", "data": data, "out": tmp_path / "o.jsonl", "server": url, "concurrency": 100}
        command = arguments("sh", "-c", limited, "sh", BIN / "dflash-extract", "generate", **flags)
        done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and not together.broken, done.stderr
    assert len(read_lines(flags["out"])) == 100


def test_bad_addresses(tmp_path):
    flags = {"model": "m", "data": write_rows(tmp_path / "d.jsonl", [chat("q")]), "out": tmp_path / "o.jsonl"}
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        assert "does not answer" in extract.refusal("generate", server=f"http://{address}", **flags)
        for server in (address, f"http://name:secret@{address}"):
            error = extract.refusal("generate", server=server, **flags)
            assert "--server takes an address" in error and "secret" not in error
    with serving(lambda *_: (404, b"")) as url:
        assert "status 404" in extract.refusal("generate", server=url, **flags)
    assert not flags["out"].exists()
