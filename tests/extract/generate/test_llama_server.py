"""`generate --server` against llama.cpp."""

import shutil
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from support.helpers import REAL_MODEL, arguments, chat, extract, load_target, read_lines, write_rows
from support.llama import KEY, Server, write_gguf
from support.templates import Masker

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp, which .ci/run installs"),
]
QUESTIONS = [f"What is {n} plus {n + 3}?" for n in range(20)]


@contextmanager
def running_server(folder, layers):
    server = Server(write_gguf(folder / "smol.gguf", layers))
    server.start()
    try:
        yield server
    finally:
        server.stop()
        server.file.unlink()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """It has two of the model's 30 layers, which is enough where the answers' words do not matter."""
    with running_server(tmp_path_factory.mktemp("llama"), layers=2) as server:
        yield server


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)


@pytest.fixture
def flags(server, tmp_path):
    data = write_rows(tmp_path / "d.jsonl", map(chat, QUESTIONS))
    where = {"model": REAL_MODEL, "server": server.url, "data": data, "out": tmp_path / "o.jsonl"}
    return where | {"max_new_tokens": 2, "concurrency": 2}


def wait_for_rows(file, count):
    deadline = time.monotonic() + 120
    while not (file.exists() and file.read_bytes().count(b"\n") >= count):
        assert time.monotonic() < deadline
        time.sleep(0.005)


def assert_each_answered_once(file):
    rows = read_lines(file)
    assert [row["messages"][0]["content"] for row in rows] == QUESTIONS
    assert all(len(row["messages"]) == 2 and row["messages"][1]["finish_reason"] for row in rows)
    assert KEY not in file.read_text()


def test_every_turn_is_the_targets_greedy_answer_in_its_context(tmp_path):
    two_turns = chat("What is the capital of France?", "old", "And of Italy?", "old")
    data = write_rows(tmp_path / "d.jsonl", [two_turns, chat("Tell a story.")])
    out = tmp_path / "o.jsonl"
    with running_server(tmp_path, layers=30) as server:
        extract("generate", model=REAL_MODEL, server=server.url, data=data, out=out, max_new_tokens=12)
    model = load_target(REAL_MODEL)
    masker = Masker(REAL_MODEL)
    rows = read_lines(out)
    assert [m["finish_reason"] for row in rows for m in row["messages"][1::2]] == ["stop", "stop", "length"]
    for row in rows:
        assert all(message["token_ids"] for message in row["messages"][1::2])
        (document,) = masker.encode(row).documents
        ids = torch.tensor(document.ids).long()
        taught = torch.tensor(document.mask[1:])
        assert taught.any()
        with torch.no_grad():
            assert torch.equal(model(ids[None]).logits[0, :-1].argmax(1)[taught], ids[1:][taught])
    assert masker(rows[0])[0].count("<|im_end|>⟧") == 2 and "Rome" in rows[0]["messages"][3]["content"]


def test_kills_leave_each_prompt_answered_once(flags):
    for count in (2, 6):
        process = subprocess.Popen(arguments(Path(sys.executable).with_name("dflash-extract"), "generate", **flags))
        try:
            wait_for_rows(flags["out"], count)
        finally:
            process.kill()
        assert process.wait() == -9 and len(flags["out"].read_bytes().splitlines()) < len(QUESTIONS)
    with flags["out"].open("ab") as file:
        file.write(b'{"sampling":{"mod')
    extract("generate", **flags)
    assert_each_answered_once(flags["out"])


def test_a_restart_of_the_server_leaves_each_prompt_answered_once(server, flags):
    at_restart = []

    def restart():
        wait_for_rows(flags["out"], 2)
        server.stop()
        at_restart.append(len(flags["out"].read_bytes().splitlines()))
        server.start()

    thread = threading.Thread(target=restart)
    thread.start()
    extract("generate", **flags)
    thread.join()
    assert at_restart[0] < len(QUESTIONS)
    assert_each_answered_once(flags["out"])


def test_a_wrong_key_and_a_prompt_that_is_too_long(flags, monkeypatch):
    write_rows(flags["data"], [chat("word " * 400), chat("Hi")])
    assert "line 1: the server gave status 400 and no answer" in extract.refusal("generate", **flags)
    monkeypatch.setenv("OPENAI_API_KEY", "another-dummy")
    assert "set it in OPENAI_API_KEY" in extract.refusal("generate", **flags)
