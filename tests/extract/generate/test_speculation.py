"""The live acceptance length, from a scripted server whose counters are real Prometheus ones."""

import itertools
from types import SimpleNamespace

import pytest
from prometheus_client import CollectorRegistry, Counter, generate_latest

from support.helpers import chat, extract
from support.scripted_server import generate_through, reply

PROMPTS = [chat(str(n)) for n in range(4)]


class Speculating:
    """Each answer has 11 tokens: a first, and 4 drafts with 6 accepted in all. Two engines take turns."""

    def __init__(self):
        self.restart()

    def restart(self):
        self.registry = CollectorRegistry()
        self.engines = itertools.cycle("01")
        names = ("generation_tokens", "spec_decode_num_drafts", "spec_decode_num_accepted_tokens")
        names += ("spec_decode_num_accepted_tokens_per_pos",)
        self.counters = [Counter(f"vllm:{name}", "", ["engine"], registry=self.registry) for name in names]
        self.count(0, 0, 0)

    def count(self, tokens, drafts, accepted):
        engine = next(self.engines)
        for counter, amount in zip(self.counters, (tokens, drafts, accepted, accepted), strict=True):
            counter.labels(engine).inc(amount)

    def metrics(self):
        return generate_latest(self.registry)

    def answer(self, request):
        self.count(11, 4, 6)
        return reply({"content": "a"}, top={"usage": {"completion_tokens": 11}})


@pytest.fixture
def server():
    server = Speculating()
    server.count(9000, 1000, 7000)  # before the job
    return server


def notes_of(folder, respond, metrics):
    return generate_through(folder, PROMPTS, respond, extract.notes, metrics=metrics, concurrency=1)


def test_the_figures_are_those_of_this_job_on_all_engines(server, tmp_path, monkeypatch):
    clock = SimpleNamespace(monotonic=iter([100.0, 108.0]).__next__)
    monkeypatch.setattr("dflash_extract.generate.server.time", clock)
    notes = notes_of(tmp_path, server.answer, server.metrics)
    assert "live acceptance length 2.500 over 16 drafts, at 5.5 tokens a second" in notes
    assert "other traffic" not in notes


def test_other_traffic_is_named(server, tmp_path):
    def shared(request):
        server.count(5, 4, 0)
        return server.answer(request)

    notes = notes_of(tmp_path, shared, server.metrics)
    assert "length 1.750" in notes and "other traffic: 20 of 64 tokens" in notes


def test_a_restart_gives_no_figure(server, tmp_path):
    def restarting(request):
        if request["messages"][0]["content"] == "2":
            server.restart()
        return server.answer(request)

    notes = notes_of(tmp_path, restarting, server.metrics)
    assert "live acceptance is not known" in notes and "acceptance length" not in notes


@pytest.mark.parametrize("text", [b"vllm:generation_tokens_total 5\n", b"<html>{ a page", b"\xff\x00", b'{"a": 1}'])
def test_a_server_without_a_drafter_draws_no_warning(server, text, tmp_path):
    assert "acceptance" not in notes_of(tmp_path, server.answer, lambda: text)
