"""A file as people really save it gives the same documents as a clean one."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
import zipfile
from functools import partial

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dflash_extract.conversations.columns import parse_record
from dflash_extract.inputs import text as text_files
from dflash_extract.inputs.files import read_records
from dflash_extract.inputs.records import Unusable
from dflash_extract.inputs.sources import data_files
from dflash_extract.settings import DataSettings
from dflash_shared import DFlashError
from support.helpers import chat, write_rows

PAIRS = [("Où est le café, s'il vous plaît?", 'Il dit "là";\n\tà gauche.'), ("007", " 1,50"), ("NA", "null")]
ROWS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(separator=",", header=("prompt", "completion"), **options):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n", **options).writerows([header, *PAIRS])
    return text.getvalue()


def columnar(write):
    sink = io.BytesIO()
    write(pa.Table.from_pylist(ROWS), sink)
    return sink.getvalue()


def arrow(opener):
    def write(rows, sink):
        with opener(sink, rows.schema) as writer:
            writer.write_table(rows)

    return columnar(write)


def zipped(**members):
    sink = io.BytesIO()
    with zipfile.ZipFile(sink, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return sink.getvalue()


def records_of(*data, **flags):
    settings = DataSettings(model="unused", data=list(map(str, data)), **flags)
    with data_files(settings) as files:
        return list(read_records(files, settings))


def pairs_of(*data, **flags):
    shapes = (
        parse_record(row.fields(), DataSettings(model="unused", data=["unused"])) for row in records_of(*data, **flags)
    )
    return [tuple(message.content for message in each.messages) for each in shapes]


def saved(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


VARIANTS = {
    "clean.jsonl": JSONL,
    "my chats [1].txt": JSONL,
    "lines.json": JSONL.rstrip(),
    "joined.jsonl": "\ufeff" + JSONL.replace("\n", "\n\ufeff"),
    "crlf.jsonl": JSONL.replace("\n", "\r\n \r\n"),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "array.json": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"data": ROWS, "version": 1}, indent=1),
    "printed.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "pasted.json": f"```json\n// [see] below\n{json.dumps(ROWS, indent=2)}\n```\n",
    "pasted.jsonl": f"# chats\n```\n{JSONL}```",
    "pasted.csv": f"```csv\n{table()}```\n",
    "a.jsonl.gz": gzip.compress(JSONL.encode()),
    "a.csv.bz2": bz2.compress(table().encode()),
    "a.json.xz": lzma.compress(json.dumps(ROWS).encode()),
    "a.jsonl.zst": pa.compress(JSONL.encode(), "zstd", asbytes=True),
    "a.jsonl.lz4": pa.compress(JSONL.encode(), "lz4", asbytes=True),
    "misnamed.jsonl": gzip.compress(JSONL.encode()),
    "a.zip": zipped(**{"in/a.csv": table(), "__MACOSX/._a.csv": b"\0"}),
    "a.parquet": columnar(pq.write_table),
    "a.parquet.gz": gzip.compress(columnar(pq.write_table)),
    "stream.arrow": arrow(pa.ipc.new_stream),
    "file.arrow": arrow(pa.ipc.new_file),
    "a.csv": table(),
    "a.tsv": table("\t"),
    "semicolons.CSV": "sep=;\n" + table(";"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL).replace("\n", "\r\n").encode("utf-8-sig"),
    "excel.txt": table("\t").encode("utf-16"),
    "titled.csv": "Prompts, for a test\n\nText\n" + table(header=("Prompt ", "COMPLETION")) + ",\n\n",
    "twice.csv": table().replace("NA", "prompt,completion\nNA"),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_every_variant_gives_the_same_rows(name, tmp_path):
    assert pairs_of(saved(tmp_path, name, VARIANTS[name])) == PAIRS


COMPRESSORS = {
    "gzip": gzip.compress,
    "bzip2": bz2.compress,
    "xz": lzma.compress,
    "zstd": partial(pa.compress, codec="zstd", asbytes=True),
    "lz4": partial(pa.compress, codec="lz4", asbytes=True),
}


@pytest.mark.parametrize("compress", COMPRESSORS.values(), ids=COMPRESSORS)
def test_compression_is_known_by_content_and_read_to_the_last_member(compress, tmp_path):
    member = compress(JSONL.encode())
    assert pairs_of(saved(tmp_path, "misnamed.csv.xz", member + member)) == PAIRS + PAIRS
    assert pairs_of(saved(tmp_path, "a.parquet", compress(columnar(pq.write_table)))) == PAIRS
    assert pairs_of(saved(tmp_path, "a.csv", compress(table().encode("cp1252"))), encoding="cp1252") == PAIRS


@pytest.mark.parametrize("compress", COMPRESSORS.values(), ids=COMPRESSORS)
def test_a_compressed_file_that_is_cut_or_damaged_says_so(compress, tmp_path):
    intact = compress(JSONL.encode())
    cuts = [intact[:length] for length in range(8, len(intact), 9)] + [intact[:-1]]
    for content in [*cuts, intact[:6] + b"\xff" * 8 + intact[14:]]:
        with pytest.raises(DFlashError, match=r"cannot be read .* give an intact file"):
            records_of(saved(tmp_path, "a.jsonl", content))


def test_tsv_without_quoting_keeps_its_quotes(tmp_path):
    assert pairs_of(saved(tmp_path, "a.tsv", 'prompt\tcompletion\n"Hi" means?\tSay "hello"\n')) == [
        ('"Hi" means?', 'Say "hello"')
    ]


def test_rows_are_numbered_by_their_first_line(tmp_path):
    assert [row.number for row in records_of(saved(tmp_path, "a.jsonl", "\n\n" + JSONL))] == [3, 4, 5]
    assert [row.number for row in records_of(saved(tmp_path, "a.csv", "Title\n" + table()))] == [3, 5, 6]


def test_an_array_is_the_same_wherever_its_blocks_end(tmp_path, monkeypatch):
    generator = random.Random(0)
    values = [-1.5e10, True, None, 'a"]\\é😀', [[], {}], 12345]
    rows = [{"text": "x" * generator.randrange(40), "more": generator.sample(values, 3)} for _ in range(30)]
    for block in range(1, 60):
        monkeypatch.setattr(text_files, "_BLOCK_CHARACTERS", block)
        file = saved(tmp_path, "a.json", json.dumps(rows, indent=generator.choice([None, 1])))
        assert [row.fields() for row in records_of(file)] == rows


def test_a_record_parses_the_same_in_an_array_as_on_a_line(tmp_path):
    rows = [{"text": "half \ud83d of a pair", "id": 2**64, "score": float("inf")}, {"text": "a", "input": float("nan")}]
    for file in (saved(tmp_path, "a.json", json.dumps(rows)), write_rows(tmp_path / "a.jsonl", rows)):
        assert json.dumps([record.fields() for record in records_of(file)]) == json.dumps(rows)


def test_a_syntax_error_has_its_line_wherever_the_blocks_end(tmp_path, monkeypatch):
    file = saved(tmp_path, "a.json", json.dumps(ROWS, indent=1).replace('"NA"', "NA"))
    for block in range(1, 60):
        monkeypatch.setattr(text_files, "_BLOCK_CHARACTERS", block)
        with pytest.raises(DFlashError, match="line 11: not valid JSON"):
            records_of(file)


def test_an_overlong_record_in_an_array_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "_BLOCK_CHARACTERS", 10)
    monkeypatch.setattr(text_files, "MAX_RECORD_CHARACTERS", 100)
    with pytest.raises(DFlashError, match="line 1: longer than"):
        records_of(saved(tmp_path, "a.json", json.dumps([{"text": "b" * 500}])))


def test_fields_may_differ_in_type_and_gain_no_nulls(tmp_path):
    def calling(arguments):
        return {
            "messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}]
        }

    rows = [calling({"a": 1}) | {"id": 1}, calling({"b": None}) | {"id": "two"}, calling("text")]
    assert [row.fields() for row in records_of(write_rows(tmp_path / "a.jsonl", rows))] == rows
    rows = [calling({"a": 1}), calling({"b": "x"})]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert [row.fields() for row in records_of(tmp_path / "a.parquet")] == rows


def test_a_value_that_python_cannot_hold_costs_only_its_own_row(tmp_path):
    days = pa.array([2**31 - 1 if number == 70 else 0 for number in range(100)], pa.date32())
    rows = pa.table({"text": ["a"] * 100, "day": days})
    with pa.ipc.new_file(str(tmp_path / "a.arrow"), rows.schema) as writer:
        writer.write_table(rows)
    records = records_of(tmp_path / "a.arrow")
    assert len(records) == 100 and [each.number for each in records if isinstance(each.content, Unusable)] == [71]


def test_columns_that_datasets_holds_as_json_are_parsed(tmp_path):
    rows = [chat("q", "a"), chat([{"type": "text", "text": "q"}], '"a"')]
    features = datasets.Features(messages=datasets.List({"role": datasets.Value("string"), "content": datasets.Json()}))
    encoded = [{"messages": [m | {"content": json.dumps(m["content"])} for m in row["messages"]]} for row in rows]
    both = datasets.Dataset.from_list(encoded, features=features)
    both.save_to_disk(tmp_path / "saved")
    both.to_parquet(tmp_path / "a.parquet")
    assert pairs_of(tmp_path / "saved") == pairs_of(tmp_path / "a.parquet") == [("q", "a"), ("q", '"a"')]


@pytest.mark.parametrize(
    ("name", "content", "last"),
    [
        ("a.csv", 'text\n"See:\n| Input | Output |"\nend\n', {"text": "end"}),
        ("a.csv", 'prompt,completion\n"id, context, question, answer",a\nq,b\n', {"prompt": "q", "completion": "b"}),
        ("a.txt", "The parts are, input, output, and state\nend\n", {"text": "end"}),
        ("a.jsonl", '{"text": "first"}\n{"items": [{}], "text": "end"}', {"items": [{}], "text": "end"}),
    ],
)
def test_data_that_looks_like_a_header_is_data(name, content, last, tmp_path):
    _, second = records_of(saved(tmp_path, name, content))
    assert second.fields() == last


def test_an_overlong_line_costs_only_its_own_row(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "MAX_RECORD_CHARACTERS", 100)
    rows = records_of(write_rows(tmp_path / "a.jsonl", [{"text": "a"}, {"text": "b" * 500}, {"text": "c"}]))
    assert [isinstance(row.content, Unusable) for row in rows] == [False, True, False] and rows[2].number == 3


def test_folders_globs_and_repeats_read_each_file_once_in_order(tmp_path):
    (tmp_path / "in/.cache").mkdir(parents=True)
    for name, row in zip(("a.jsonl", "in/b.jsonl", "in/c.json"), ROWS, strict=True):
        write_rows(tmp_path / name, [row])
    for name in ("README.md", "in/.cache/d.json", "dataset_info.json"):
        saved(tmp_path, name, "{}")
    assert pairs_of(tmp_path) == pairs_of(tmp_path / "**/?.json*") == PAIRS
    assert pairs_of(tmp_path / "in", tmp_path) == [*PAIRS[1:], PAIRS[0]]


def test_a_saved_dataset_and_its_splits(tmp_path):
    chats = datasets.Dataset.from_list([chat(*pair) for pair in PAIRS])
    chats.select([2, 0]).save_to_disk(tmp_path / "one", num_shards=2)
    datasets.DatasetDict(train=chats, test=chats.select([1])).save_to_disk(tmp_path / "two")
    assert pairs_of(tmp_path / "one") == [PAIRS[2], PAIRS[0]]
    assert (pairs_of(tmp_path / "two"), pairs_of(tmp_path / "two", data_split="test")) == (PAIRS, PAIRS[1:2])
    with pytest.raises(DFlashError, match="one of train, test"):
        pairs_of(tmp_path / "two", data_split="dev")


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.json", json.dumps(ROWS, indent=1).replace('"007"', "007"), "line 7: not valid JSON"),
        ("a.json", json.dumps(ROWS)[:-1], "never closed"),
        ("a.json", "[" * 100_000 + "{", "is never closed|nested|not valid JSON"),
        ("a.csv", table() + '"open,a\nb,c\n', "line 6: a quote is out of place"),
        ("a.json", json.dumps({"examples": ROWS, "data": ROWS}), "a second array"),
        ("a.json", json.dumps({"data": ROWS}, indent=1) * 2, "more JSON follows"),
        ("a.json", json.dumps({"data": ROWS, "note": "cut"})[:-3], "not valid JSON"),
        ("a.csv", "query,reply\nq,a\n", "--columns prompt=NAME"),
        ("a.csv", "prompt,Prompt\nq,a\n", "names a column twice"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-12], "cannot be read"),
        ("a.zip", zipped(**{"a.gz": gzip.compress(JSONL.encode())}), "an archive within an archive"),
        ("a.parquet", columnar(pq.write_table)[:-12], "cannot be read"),
        ("a.jsonl", JSONL.encode("utf-16") + b"\x00\xd8a\x00", "cannot be read .* --encoding"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1\n", "not data"),
        ("a.xlsx", zipped(**{"[Content_Types].xml": ""}), "save it as CSV"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_says_why(name, content, words, tmp_path):
    with pytest.raises(DFlashError, match=words):
        pairs_of(saved(tmp_path, name, content))


@pytest.mark.parametrize(
    ("content", "first"),
    [
        ("text,label\nquestion,answer\nhello,x\n", {"text": "question", "label": "answer"}),
        ("id;text\ninput;output\n2;hello\n", {"id": "input", "text": "output"}),
        (",text\nquestion,answer\n1,hello\n", {"column_1": "question", "text": "answer"}),
        ('text\n"question,answer"\nhello\n', {"text": "question,answer"}),
    ],
)
def test_a_first_row_that_names_columns_is_not_the_header(content, first, tmp_path, capsys):
    row, _ = records_of(saved(tmp_path, "a.csv", content))
    assert row.fields() == first and not capsys.readouterr().err


def test_lines_above_the_header_are_named(tmp_path, capsys):
    assert pairs_of(saved(tmp_path, "a.csv", "Text,\n" + table())) == PAIRS
    assert "line 2 is taken as the header" in capsys.readouterr().err


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv"])
def test_conversations_as_datasets_exports_them(suffix, tmp_path):
    def calling(name, arguments):
        return {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"function": {"name": name, "arguments": arguments}}],
        }

    rows = [
        {"prompt": chat("it's", "a\n b", "q")["messages"], "completion": [calling("f", '{"a": 1}'), said]}
        for said in ({"role": "assistant", "content": "array([1 2])"}, calling("g", "{}"))
    ]
    dataset = datasets.Dataset.from_list(rows)
    write = {"jsonl": dataset.to_json, "parquet": dataset.to_parquet, "csv": dataset.to_csv}[suffix]
    write(tmp_path / f"a.{suffix}")
    settings = DataSettings(model="unused", data=["unused"])
    warnings = set()
    found = [parse_record(row.fields(), settings, warnings.add) for row in records_of(tmp_path / f"a.{suffix}")]
    assert found == [parse_record(row, settings) for row in rows] and not warnings


def test_keys_beside_the_array_of_rows_are_named_wherever_the_blocks_end(tmp_path, capsys, monkeypatch):
    file = saved(tmp_path, "a.json", json.dumps({"data": ROWS, "persona": "Be brief.", "tags": [], "my note": "[{"}))
    for block in range(10, 60):
        monkeypatch.setattr(text_files, "_BLOCK_CHARACTERS", block)
        assert pairs_of(file) == PAIRS
        assert "2 keys beside its records not read" in capsys.readouterr().err
    assert pairs_of(file, ignore_columns=["persona"]) == PAIRS
    assert "--ignore-columns 'my note'" in capsys.readouterr().err


def test_a_wrapper_with_nothing_else_to_read_draws_no_warning(tmp_path, capsys):
    assert pairs_of(saved(tmp_path, "a.json", json.dumps({"data": ROWS}))) == PAIRS
    two_splits = saved(tmp_path, "b.json", json.dumps({"train": ROWS, "test": ROWS}))
    assert pairs_of(two_splits, ignore_columns=["test"]) == PAIRS
    assert not capsys.readouterr().err


def test_rows_that_repeat_the_header_are_not_records(tmp_path):
    assert pairs_of(saved(tmp_path, "a.csv", table() * 3)) == PAIRS * 3
