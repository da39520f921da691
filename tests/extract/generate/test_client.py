"""How long and how often a request is repeated, against scripted servers."""

import threading
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from dflash_extract.generate.client import Connection
from dflash_extract.inputs.records import Unusable
from dflash_extract.settings import GenerateSettings
from dflash_shared import DFlashError
from support.mocks import serving

BODY = {"model": "m", "messages": []}


def connect(url, **flags):
    return Connection(GenerateSettings(model="m", data=["unused"], out="unused", server=url, **flags))


@pytest.fixture
def waits(monkeypatch):
    """The seconds of each wait. They pass on the connection's clock, and not in the test."""
    seconds = []

    class Clock:
        monotonic = staticmethod(lambda: 1000 + sum(seconds))

    monkeypatch.setattr("dflash_extract.generate.client.time", Clock)
    never_set = SimpleNamespace(wait=seconds.append)
    threads = SimpleNamespace(Event=lambda: never_set, Lock=threading.Lock)
    monkeypatch.setattr("dflash_extract.generate.client.threading", threads)
    return seconds


def test_waits_grow_until_the_retry_seconds_are_spent(waits):
    with serving(lambda *_: (503, b"")) as url, pytest.raises(DFlashError, match=r"does not answer \(status 503\)"):
        connect(url, retry_seconds=200).request(BODY)
    assert sum(waits) == pytest.approx(200)
    for number, wait in enumerate(waits[:8]):
        longest = min(0.25 * 2**number, 30)
        assert longest / 2 <= wait <= longest


def test_retry_after_is_obeyed_within_the_retry_seconds(waits):
    script = [(429, {}, {"Retry-After": 45}), (429, {}, {"Retry-After": 900}), (200, b"done")]
    with serving(lambda *_: script.pop(0)) as url:
        assert connect(url, retry_seconds=100).request(BODY).text == "done"
    assert waits == [45, 55]


def test_a_server_that_is_loading_gets_more_time_than_one_that_is_absent(waits):
    script = [(503, b"loading")] * 8 + [(200, b"ready")]
    with serving(lambda *_: script.pop(0)) as url:
        assert connect(url).request(None).text == "ready"
    assert sum(waits) > 10


def test_a_failure_is_the_prompts_own_after_three_tries_on_a_working_server(waits):
    def respond(method, path, body, headers):
        return (200, b"") if b"Hello" in body else (500, {"message": "too odd"})

    with serving(respond) as url, pytest.raises(Unusable) as caught:
        connect(url).request(BODY)
    assert caught.value.detail == "too odd"
    assert len(waits) == 2


def test_stopping_ends_a_wait_at_once():
    asked = threading.Event()

    def respond(*_):
        asked.set()
        return 429, {}, {"Retry-After": 20}

    with serving(respond) as url, ThreadPoolExecutor(1) as pool:
        client = connect(url, retry_seconds=20)
        request = pool.submit(client.request, BODY)
        assert asked.wait(30)
        started = time.monotonic()
        client.close()
        with pytest.raises(CancelledError):
            request.result()
        assert time.monotonic() - started < 10
