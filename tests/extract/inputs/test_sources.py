"""Sources have names, which last from the prompts to the store."""

import pytest

from dflash_extract.inputs.sources import named_entries
from dflash_shared import DFlashError, open_store
from support.helpers import arguments, chat, extract, read_lines, token_rows, write_rows
from support.scripted_server import echo, generate_through


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("a", "b", "date=2024"):
        (tmp_path / folder).mkdir()
        write_rows(tmp_path / folder / "train.jsonl", token_rows(10, seed=len(folder) + ord(folder[0])))
    (tmp_path / "x=1.jsonl").touch()


def data(*entries):
    return [word for entry in entries for word in arguments(data=entry)]


@pytest.mark.parametrize(
    ("text", "name", "path"),
    [
        ("a/train.jsonl", "train", None),
        ("logs.v2.jsonl.gz", "logs.v2", None),
        ("a/", "a", None),
        ("a/*.jsonl", "a", None),
        ("a/chat-*.jsonl", "chat", None),
        ("s3://bucket/code/k=v.parquet", "k=v", None),
        ("openai/gsm8k@refs/convert/parquet:main:test", "gsm8k", None),
        ("date=2024/train.jsonl", "train", None),
        ("date=20*/train.jsonl", "train", None),
        ("x=1.jsonl", "x=1", None),
        ("maths=openai/gsm8k:main", "maths", "openai/gsm8k:main"),
        ("my chats=date=2024/train.jsonl", "my chats", "date=2024/train.jsonl"),
        ("a=a/train.jsonl", "a", "a/train.jsonl"),
        ("far=s3://bucket/k=v", "far", "s3://bucket/k=v"),
    ],
)
def test_a_name_is_given_or_is_the_stem_and_no_path_is_split(text, name, path):
    (entry,) = named_entries([text])
    assert (entry.name, entry.path) == (name, path or text)


def test_names_are_distinct():
    assert [entry.name for entry in named_entries(["a/train.jsonl", "b/train.jsonl"])] == ["a/train", "b/train"]
    assert [entry.name for entry in named_entries(["a", "a=b"])][1:] == ["a"]
    assert len({entry.name for entry in named_entries(["a", "a=b", "o/d:x", "o/d:y"])}) == 4
    with pytest.raises(DFlashError, match="2 --data are named n"):
        named_entries(["n=a", "n=b"])


def test_preview_a_dry_run_and_info_count_alike_and_an_append_adds(target, tmp_path):
    both = data("chat=a/train.jsonl", "b")
    expected = {}
    for name, folder in (("chat", "a"), ("b", "b")):
        rows = read_lines(tmp_path / folder / "train.jsonl")
        tokens = sum(len(row["input_ids"]) for row in rows)
        expected[name] = {
            "documents": 10,
            "tokens": tokens,
            "supervised_tokens": sum(sum(r["loss_mask"]) for r in rows),
        }
    assert extract.json("preview", *both, model=target)["sources"] == expected
    assert extract.json("run", *both, model=target, store="s", dry_run=True)["sources"] == expected
    assert extract.json("run", *both, model=target, store="s")["sources"] == expected
    assert "has the source talk as chat" in extract.refusal("run", *data("talk=a", "b"), model=target, store="s")

    sources = extract.json("run", model=target, store="s", data="chat=date=2024", append=True)["sources"]
    assert (sources["chat"]["documents"], sources["b"]) == (20, expected["b"])
    assert extract.json("convert", "s", "small", codec="int2")["sources"] == sources


def test_a_column_names_the_rows_through_generate(target, tmp_path):
    rows = [chat(f"q{n}") | {"meta": {"topic": topic}} for n, topic in enumerate(["maths", " code ", 7, None])]
    flags = {"model": target, "data": write_rows(tmp_path / "p.jsonl", rows), "out": "o.jsonl", "max_new_tokens": 4}
    assert "no record has text or a number in --source-column" in extract.refusal(
        "generate", source_column="x", **flags
    )
    assert "1 of 4 records: nothing in --source-column" in extract.notes(
        "generate", source_column="meta.topic", **flags
    )
    extract("generate", **flags)  # with no name given, the answers keep theirs
    assert "which is now x" in extract.refusal("generate", **flags | {"data": "x=p.jsonl"})
    assert "not read" not in extract.notes("run", model=target, data="o.jsonl", store="s", val_fraction=0)
    assert [document.source for document in open_store("s")] == ["maths", "code", "7", "p"]
    assert list(extract.json("preview", model=target, data="all=o.jsonl")["sources"]) == ["all"]


def test_a_servers_answers_keep_the_name(tmp_path):
    (row,), _ = generate_through(tmp_path, [chat("q") | {"kind": "k"}], echo, source_column="kind")
    assert row["source"] == "k"


def test_a_sample_spans_the_sources_lies_within_a_larger_one_and_can_be_completed(target):
    def stored(store):
        return {(each.source, *each.tokens.tolist()) for each in open_store(store)}

    both = data("a", "b")
    for size in (6, 12):
        extract("run", *both, model=target, store=size, sample=size)
    assert len(stored("6")) == 6 and len(stored("12")) == 12 and stored("6") < stored("12")
    assert {document[0] for document in stored("6")} == {"a", "b"}
    assert "--sample 6 (now unset)" in extract.refusal("run", *both, model=target, store="6")
    assert extract.json("run", *both, model=target, store="6", append=True)["documents"] == 20

    extract("generate", *both, model=target, out="o.jsonl", sample=6, max_new_tokens=2)
    assert extract.json("preview", model=target, data="o.jsonl")["documents"] == 6
