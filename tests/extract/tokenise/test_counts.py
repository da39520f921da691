"""The commands name the columns that they do not read, and the files that give nothing."""

import json
import zipfile

import pytest

from dflash_extract.conversations.columns import parse_record
from dflash_extract.inputs.records import Record
from dflash_extract.settings import DataSettings
from dflash_extract.tokenise.counts import counting_records
from dflash_shared.errors import AccessError
from support.full_disk import files_limited_to
from support.helpers import chat, extract, write_rows
from support.scripted_server import generate_through, reply
from support.templates import CONVERSATIONS


def test_unread_columns_are_counted_until_they_are_ignored(target, tmp_path):
    rows = [chat("q", "a") | {"id": 1}, chat("r", "b") | {"id": 2, "my note": "n"}, chat("s", "c") | {"id": None}]
    flags = {"model": target, "data": write_rows(tmp_path / "a.jsonl", rows)}
    notes = extract.notes("preview", **flags)
    assert f'2 of 3 records, first {flags["data"]} line 1: column "id" not read' in notes and "--columns" in notes
    assert "--ignore-columns 'id,my note'" in notes
    remarks = extract.json("preview", **flags)["remarks"]
    assert list(remarks.values()) == [2, 1]
    assert extract.json("run", store=tmp_path / "store", **flags)["remarks"] == remarks
    assert "not read" not in extract.notes("preview", ignore_columns="id,my note", **flags)


def test_keys_that_are_data_are_named_only_up_to_a_limit(target, tmp_path):
    data = write_rows(tmp_path / "a.jsonl", [chat("q", "a") | {f"key {number}": 1} for number in range(130)])
    remarks = extract.json("preview", model=target, data=data)["remarks"]
    assert (len(remarks), sum(remarks.values())) == (101, 130)


def test_what_generate_writes_draws_no_warning(target, tmp_path):
    data = write_rows(tmp_path / "a.jsonl", [chat("q") | {"topic": "t"}])
    out = tmp_path / "answers.jsonl"
    assert 'column "topic" not read' in extract.notes("generate", model=target, data=data, out=out, max_new_tokens=2)
    assert extract.json("preview", model=target, data=out)["remarks"] == {}


def test_each_source_that_gives_nothing_is_named(target, tmp_path):
    data = tmp_path / "data"
    data.mkdir()
    write_rows(data / "a.jsonl", [chat("q" * 99, "a")])
    write_rows(data / "b.jsonl", [chat("q", "a"), chat("r", "b")])
    (data / "c.csv").write_text("prompt,completion\n")
    with zipfile.ZipFile(data / "d.zip", "w") as archive:
        archive.writestr("long.jsonl", json.dumps(chat("r" * 99, "a")))
        archive.writestr("short.jsonl", json.dumps(chat("s", "a")))
    empty = {f"{data}/{name}" for name in ("a.jsonl", "c.csv", "d.zip/long.jsonl")}
    flags = {"model": target, "data": data, "max_length": 40, "max_unusable": 0.5}
    assert set(extract.json("preview", **flags)["empty_sources"]) == empty
    assert extract.json("preview", limit=2, **flags)["empty_sources"] == [f"{data}/a.jsonl"]

    notes = extract.notes("run", store=tmp_path / "store", **flags)
    assert all(f"warning: nothing comes from {name}," in notes for name in empty)
    assert set(extract.json("info", tmp_path / "store")["empty_sources"]) == empty


def test_what_generate_writes_through_a_server_is_all_read(tmp_path):
    call = {
        "index": 0,
        "id": "c1",
        "type": "function",
        "function": {"name": "weather", "arguments": '{"city": "Rome"}'},
    }
    answer = reply({"content": "a", "reasoning": "r", "tool_calls": [call]})
    (row,), _ = generate_through(tmp_path, [CONVERSATIONS["tools"]], lambda _request: answer)
    assert "regenerated" in row["messages"][1]
    remarks = set()
    parse_record(row, DataSettings(model="unused", data=["unused"]), remarks.add)
    assert not remarks


def test_the_unread_column_of_a_record_that_lacks_its_answer_is_named(target, tmp_path):
    data = write_rows(tmp_path / "a.jsonl", [chat("q", "a"), {"prompt": "q", "reply": "a"}])
    assert 'column "reply" not read' in extract.notes("preview", model=target, data=data, max_unusable=1)


@pytest.mark.parametrize(("name", "cause"), [("list.jsonl", "File too large"), ("lost/list.jsonl", "No such file")])
def test_a_list_that_cannot_be_written_is_named(tmp_path, name, cause):
    settings = DataSettings(model="unused", data=["unused"], unusable_list=tmp_path / name)
    refusal = pytest.raises(AccessError, match=rf"cannot write \S+{name} \({cause}")
    with files_limited_to(10), refusal, counting_records(settings) as counts:
        counts.add(Record("a.jsonl", 1, ""), None, ["changed"])
