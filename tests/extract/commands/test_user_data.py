"""Users' data through `preview` and `run`."""

import json
import shutil

import pytest
from typer.testing import CliRunner

from dflash_extract.tokenise import pool
from dflash_shared import open_store
from support.helpers import ROOT, TEMPLATE, arguments, chat, extract, read_lines, snapshot, write_rows
from support.templates import said, user

IMAGE = {"messages": [user([{"type": "image", "url": "cat.png"}]), said("A cat.")]}
EXAMPLES = ROOT / "docs/examples"


@pytest.fixture
def weightless(target, tmp_path):
    return shutil.copytree(target, tmp_path / "weightless", ignore=shutil.ignore_patterns("*.safetensors"))


@pytest.fixture
def mixed(tmp_path):
    file = write_rows(tmp_path / "mixed.jsonl", [IMAGE, *(chat(f"q{n}", "a") for n in range(27)), IMAGE])
    file.write_text(file.read_text() + "{broken\n")
    return file


def test_unusable_rows_are_counted_by_cause_and_listed(target, mixed, tmp_path):
    flags = {"model": target, "data": mixed, "store": tmp_path / "s", "unusable_list": tmp_path / "bad.jsonl"}
    notes = CliRunner().invoke(extract.app, arguments("run", **flags)).stderr
    assert "2 of 30 records left out: images" in notes and f"{mixed} line 1, {mixed} line 29\n" in notes
    listed = [(entry["file"], entry["line"], entry["cause"]) for entry in read_lines(tmp_path / "bad.jsonl")]
    media = "images, which the target does not take"
    assert listed == [(str(mixed), 1, media), (str(mixed), 29, media), (str(mixed), 30, "not valid JSON")]
    facts = extract.json("info", tmp_path / "s")
    assert facts["documents"] == 27
    assert facts["unusable"] == {media: 2, "not valid JSON": 1}


def test_too_many_stop_the_run_before_the_weights_are_needed(weightless, mixed, tmp_path):
    flags = {"model": weightless, "data": mixed, "store": tmp_path / "s"}
    error = extract.refusal("run", max_unusable=0.09, **flags)
    assert f"{mixed} line 1: images" in error and "3 of 30 records" in error and not (tmp_path / "s").exists()
    before = mixed.read_bytes()
    assert "holds something else" in extract.refusal("run", unusable_list=mixed, **flags)
    assert mixed.read_bytes() == before


def test_preview_shows_what_run_stores(target, weightless, tmp_path):
    data = ["--data", EXAMPLES / "pairs.csv", "--data", EXAMPLES / "sharegpt.json"]
    facts = extract.json("preview", *data, model=weightless, show=100)
    extract("run", *data, model=target, store=tmp_path / "s", val_fraction=0)
    store = open_store(tmp_path / "s")
    lengths = [len(document.tokens) for document in store.documents()]
    assert (facts["documents"], facts["length"]["most"], facts["tokens"]) == (len(lengths), max(lengths), sum(lengths))
    for shown, document in zip(facts["shown"], store.documents(), strict=True):
        pairs = [(token, piece["supervised"]) for piece in shown["pieces"] for token in piece["ids"]]
        assert pairs == list(zip(document.tokens.tolist(), document.loss_mask.tolist(), strict=True))
        assert shown["place"] == store.manifest.name_of(store.index("train")[document.index])


def test_preview_colours_the_answer_and_prints_no_code_of_the_users(weightless, tmp_path, monkeypatch):
    flags = {"model": weightless, "data": write_rows(tmp_path / "d.jsonl", [chat("\x1b[2J[bold]q", "yes")])}
    plain = extract("preview", **flags)
    assert "\\x1b[2J[bold]q" in plain and "⟦yes<|end|>⟧" in plain and "\x1b" not in plain
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert "assistant\n\x1b[30;42myes<|end|>\x1b[0m" in extract("preview", **flags)


def test_several_processes_give_the_store_of_one(target, tmp_path, monkeypatch):
    (tmp_path / "t.jinja").write_text("{{ strftime_now('%Y') }}" + TEMPLATE)
    data = write_rows(tmp_path / "d.jsonl", [IMAGE if n % 50 == 7 else chat(f"{n}", "a") for n in range(700)])
    flags = {"model": target, "data": data, "layers": 0, "top_k": 0, "chat_template": tmp_path / "t.jinja"}
    extract("run", store=tmp_path / "one", tokenise_workers=1, **flags)
    extract("run", store=tmp_path / "two", tokenise_workers=2, **flags)
    assert extract.json("info", tmp_path / "two")["documents"] == 686
    assert snapshot(tmp_path / "two") == snapshot(tmp_path / "one")

    # By default this process begins alone, and hands over to the workers part of the way through.
    monkeypatch.setattr(pool.os, "sched_getaffinity", lambda _: {0, 1}, raising=False)
    monkeypatch.setattr(pool, "_ALONE_SECONDS", 0)
    extract("run", store=tmp_path / "handed over", **flags)
    assert snapshot(tmp_path / "handed over") == snapshot(tmp_path / "one")


def test_a_resume_must_read_the_data_in_the_same_way(target, tmp_path):
    data = write_rows(tmp_path / "d.jsonl", [{"a": "q", "b": "r", "completion": "s"}])
    flags = {"model": target, "data": data, "store": tmp_path / "s"}
    extract("run", columns="prompt=a", **flags)
    assert "--columns" in extract.refusal("run", columns="prompt=b", **flags)
    options = json.dumps({"enable_thinking": False})
    assert "--chat-template-kwargs" in extract.refusal("run", columns="prompt=a", chat_template_kwargs=options, **flags)
    extract("run", append=True, **flags | {"data": write_rows(tmp_path / "e.jsonl", [chat("t", "u")])})
    assert extract.json("info", tmp_path / "s")["documents"] == 2


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"columns": "prompt"}, "NAME=VALUE"),
        ({"columns": "promt=a"}, "'prompt'"),
        ({"roles": "a=boss"}, "'assistant'"),
        ({"encoding": "klingon"}, "name an encoding"),
        ({"chat_template_kwargs": "enable_thinking=false"}, "JSON object"),
        ({"data": "absent/*.jsonl"}, "matches no file"),
        ({"data": "absent/a.jsonl"}, "is not a file"),
    ],
)
def test_bad_data_flags(target, data, flags, words):
    assert words in extract.refusal("preview", **{"model": target, "data": data} | flags)
