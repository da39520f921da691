"""Which settings reach each kind of server. The scripted ones refuse and ignore what the real ones do."""

import json
import random
from functools import partial

import pytest

from support.helpers import chat, extract, read_lines
from support.scripted_server import echo, generate_through, reply

VLLM = {"id": "served", "owned_by": "vllm"}
TGI = {"id": "us/model", "owned_by": "us/model"}
OLLAMA = {"id": "qwen3:8b", "owned_by": "library"}
OLLAMA_FROM_HUB = {"id": "hf.co/us/model:latest", "owned_by": "us"}
EXTRAS = {"return_token_ids", "top_p", "top_k", "min_p", "repetition_penalty", "repeat_penalty"}
PROMPTS = [chat(str(n)) for n in range(12)]


@pytest.fixture
def generate(tmp_path):
    return partial(generate_through, tmp_path)


def quoting(request, status=400):
    return status, {"error": {"message": f"not valid: {json.dumps(request)}"}}


def settings_of(request):
    return {name: value for name, value in request.items() if name not in ("messages", "seed", "max_tokens")}


@pytest.mark.parametrize("bad", ["0", "5"])
@pytest.mark.parametrize("status", [400, 422])
def test_a_refusal_that_quotes_the_request_changes_no_later_request(generate, bad, status):
    def respond(request):
        return quoting(request, status) if request["messages"][0]["content"] == bad else echo(request)

    rows, requests = generate(PROMPTS, respond, listed=VLLM, temperature=1, concurrency=1)
    assert len(rows) == 11
    expected = {"model": "served", "temperature": 1, "return_token_ids": True, "top_p": 1, "top_k": -1, "min_p": 0}
    expected |= {"repetition_penalty": 1, "repeat_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
    assert all(settings_of(request) == expected for request in requests)


@pytest.mark.parametrize("seed", range(6))
def test_only_what_a_server_always_refuses_is_left_out_and_it_is_named(generate, seed, tmp_path):
    draw = random.Random(seed)
    unknown = set(draw.sample(sorted(EXTRAS), seed + 1))
    bad = str(draw.randrange(12))
    answered = []

    def respond(request):
        content = request["messages"][0]["content"]
        if unknown & set(request) or content == bad:
            return quoting(request)
        if content.isdigit():
            answered.append(request)
        return echo(request)

    notes = generate(PROMPTS, respond, extract.notes, temperature=1, concurrency=4)
    rows = read_lines(tmp_path / "o.jsonl")
    assert len(rows) == len(answered) == 11
    assert all(EXTRAS - set(request) == unknown for request in answered)
    assert all(set(row["sampling"]["refused_fields"]) == unknown for row in rows)
    warnings = " ".join(line for line in notes.splitlines() if line.startswith("warning"))
    assert {name for name in EXTRAS if name in warnings} == unknown


@pytest.mark.parametrize(
    ("name", "value"), [("top_k", 20), ("top_p", 0.9), ("temperature", 3), ("chat_template_kwargs", '{"a": 1}')]
)
def test_a_refused_flag_ends_the_job_with_its_name(generate, name, value, tmp_path):
    def respond(request):
        return (400, {"message": "not here"}) if name in request else echo(request)

    error = generate(PROMPTS, respond, extract.refusal, **{"temperature": 1, name: value})
    assert f"refuses --{name.replace('_', '-')} (not here)" in error
    assert not (tmp_path / "o.jsonl").exists()


def test_an_extra_that_the_server_fails_on_is_left_out(generate):
    (row,), (request,) = generate([chat("q")], lambda request: (500, b"") if "min_p" in request else echo(request))
    assert row["sampling"]["refused_fields"] == ["min_p"] and EXTRAS - set(request) == {"min_p"}


@pytest.mark.parametrize("listed", [TGI, None], ids=["itself", "behind a proxy"])
def test_tgi_gets_no_top_p_of_one_and_no_presence_penalty(generate, listed):
    def tgi(request):
        if request.get("top_p", 0.5) >= 1:
            return 422, {"error": "top_p is out of range", "error_type": "validation"}
        return echo(request)

    rows, requests = generate([chat("q")], tgi, listed=listed, temperature=1)
    assert rows[0]["messages"][1]["content"] == "Re: q"
    assert not any("presence_penalty" in request for request in requests)


@pytest.mark.parametrize(("listed", "name"), [(TGI, "TGI"), (OLLAMA, "Ollama"), (OLLAMA_FROM_HUB, "Ollama")])
def test_what_a_server_would_ignore_is_refused(generate, listed, name):
    refusal = partial(generate, respond=echo, command=extract.refusal, listed=listed)
    assert f"{name} ignores --top-k" in refusal(PROMPTS, temperature=1, top_k=20)
    assert f"{name} ignores --chat-template-kwargs" in refusal(PROMPTS, chat_template_kwargs='{"a": 1}')
    own_option = chat("q") | {"enable_thinking": False}
    assert f"line 1: {name} does not pass on its chat_template_kwargs" in refusal([own_option])


def test_ollama_gets_earlier_reasoning_and_joined_parts_and_its_sampling_defaults_are_named(generate):
    requests = []

    def thinker(request):
        requests.append(request)
        return reply({"content": "a", "reasoning": "Hm."})

    parts = [{"type": "text", "text": text} for text in ("one", "two")]
    notes = generate([chat(parts, "old", "r")], thinker, extract.notes, listed=OLLAMA, temperature=1)
    asked, answer, _ = requests[-1]["messages"]
    assert (asked["content"], answer["reasoning"]) == ("one\ntwo", "Hm.")
    assert "warning: Ollama samples with the top_k" in notes


def truncating(context):
    """As Ollama does, drop whole messages but the system's and the last, and then tokens. A word is a token."""

    def respond(request):
        system = [each for each in request["messages"] if each["role"] == "system"]
        rest = request["messages"][len(system) :]
        for start in range(len(rest)):
            count = sum(3 + len(each["content"].split()) for each in system + rest[start:])
            if count <= context:
                break
        usage = {"prompt_tokens": count if count < context else context // 2}
        usage["completion_tokens"] = min(20, request["max_tokens"])
        return reply({"content": "yes " * usage["completion_tokens"]}, top={"usage": usage})

    return respond


@pytest.mark.parametrize("listed", [OLLAMA, None], ids=["itself", "behind a proxy"])
def test_no_answer_is_kept_whose_prompt_the_server_did_not_keep(generate, listed, tmp_path):
    system = {"system": "Be brief."}
    whole = [chat("Hi"), chat("word " * 250) | system, chat("word " * 100, "old", "word " * 100)]
    cut = [chat("word " * 400), chat("Hi", "old", "word " * 280) | system, chat("word " * 200, "old", "word " * 200)]
    shifted_while_answering = chat("word " * 290)
    rows = [*whole, *cut, shifted_while_answering]
    notes = generate(rows, truncating(300), extract.notes, listed=listed, max_unusable=1)
    assert [row["origin"]["index"] for row in read_lines(tmp_path / "o.jsonl")] == [0, 1, 2]
    assert "4 of 7 records left out: the server drops the start of the prompt" in notes
    assert len(generate(rows, truncating(600), listed=listed)[0]) == 7


@pytest.mark.parametrize("usage", [None, {"prompt_tokens": 1}])
def test_a_server_that_does_not_count_cannot_be_checked_and_that_is_said(generate, usage):
    notes = generate(PROMPTS, lambda _: reply({"content": "a"}, top={"usage": usage}), extract.notes, listed=OLLAMA)
    assert notes.count("does not count prompt tokens") == 1


def test_a_server_that_counts_only_what_it_has_not_cached_keeps_its_answers(generate, tmp_path):
    cache = set()

    def respond(request):
        words = request["messages"][0]["content"].split()
        prefixes = {tuple(words[: end + 1]) for end in range(len(words))}
        usage = {"prompt_tokens": max(1, len(prefixes - cache)), "completion_tokens": 5}
        cache.update(prefixes)
        return reply({"content": "yes"}, top={"usage": usage})

    notes = generate([chat("one " * 200), chat("two " * 300)], respond, extract.notes, concurrency=1)
    assert len(read_lines(tmp_path / "o.jsonl")) == 2 and "does not count prompt tokens in full" in notes


@pytest.mark.parametrize("status", [400, 500])
def test_an_answer_that_fills_the_context_is_kept_if_the_server_fails_on_longer_prompts(generate, status):
    def respond(request):
        count = len(request["messages"][0]["content"].split())
        if count >= 300:
            return status, {"error": "too long"}
        return reply({"content": "yes"}, top={"usage": {"prompt_tokens": count, "completion_tokens": 300 - count}})

    assert len(generate([chat("word " * 280)], respond)[0]) == 1
