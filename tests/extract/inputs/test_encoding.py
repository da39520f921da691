"""Text is read right or the message names `--encoding`, and a bad byte costs no more than its own record."""

import csv
import io
import json
import random

import pytest

from dflash_extract.conversations.columns import parse_record
from dflash_extract.inputs.files import read_records
from dflash_extract.inputs.records import Unusable
from dflash_extract.inputs.sources import DataFile
from dflash_extract.settings import DataSettings
from dflash_shared import DFlashError
from support.helpers import extract

KINDS = ["jsonl", "json", "csv"]
PLAIN = ["What is 14 plus 9?", "Tell a story.", "ok"]
WESTERN = ["café", "5 €", "“Hello”", "It\u2019s", "Größe", "„groß“ ist es", "« café\u00a0» à côté", "ação", "25 °C"]
ANY_SCRIPT = [*WESTERN, "東京の天気", "😀", "Солнечно"]
LEFT_OUT = object()  # a record whose fault names --encoding


def written(texts, kind):
    rows = [{"text": text} for text in texts]
    if kind == "json":
        return json.dumps(rows, ensure_ascii=False)
    if kind == "jsonl":
        return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    table = io.StringIO()
    csv.writer(table).writerows([["text"], *([text] for text in texts)])
    return table.getvalue()


def mostly_plain(generator, others):
    """A short file's texts, of which one or two are from `others`."""
    texts = generator.choices(PLAIN, k=generator.randint(1, 5)) + generator.choices(others, k=generator.randint(1, 2))
    generator.shuffle(texts)
    return texts


@pytest.fixture
def records_in(tmp_path):
    def read(content, kind, **flags):
        file = tmp_path / f"a.{kind}"
        file.write_bytes(content)
        settings = DataSettings(model="unused", data=[str(file)], **flags)
        return list(read_records([DataFile(file.name, file)], settings))

    return read


@pytest.fixture
def texts_in(records_in):
    def text_of(record):
        try:
            return record.fields()["text"]
        except Unusable as fault:
            assert "--encoding" in fault.explained
            return LEFT_OUT

    return lambda *args, **flags: [text_of(record) for record in records_in(*args, **flags)]


@pytest.mark.parametrize("kind", KINDS)
def test_unicode_is_read_with_and_without_a_byte_order_mark(kind, texts_in, capsys):
    for encoding in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"):
        for mark in ("", "\ufeff"):
            assert texts_in((mark + written(ANY_SCRIPT, kind)).encode(encoding), kind) == ANY_SCRIPT
        assert texts_in(("\ufeff" + written(ANY_SCRIPT, kind)).encode(encoding), kind, encoding="cp1252") == ANY_SCRIPT
    assert not capsys.readouterr().err


@pytest.mark.parametrize("kind", KINDS)
def test_windows_1252_is_read_with_the_flag_and_each_accented_record_asks_for_it(kind, texts_in):
    generator = random.Random(0)
    for _ in range(60):
        texts = mostly_plain(generator, WESTERN)
        content = written(texts, kind).encode("cp1252")
        assert texts_in(content, kind) == [text if text.isascii() else LEFT_OUT for text in texts]
        assert texts_in(content, kind, encoding="cp1252") == texts


@pytest.mark.parametrize("kind", KINDS)
def test_a_stray_byte_costs_only_its_own_record(kind, texts_in):
    generator = random.Random(0)
    for stray in range(0x80, 0x100):
        texts = mostly_plain(generator, generator.choice([PLAIN, ANY_SCRIPT]))
        hit = generator.randrange(len(texts))
        damaged = bytearray(texts[hit].encode())
        damaged.insert(generator.randint(0, len(damaged)), stray)  # perhaps inside a character
        texts[hit] = damaged.decode(errors="surrogateescape")
        found = texts_in(written(texts, kind).encode(errors="surrogateescape"), kind)
        texts[hit] = LEFT_OUT
        assert found == texts


@pytest.mark.parametrize("kind", KINDS)
def test_a_megabyte_of_ascii_decides_nothing(kind, texts_in):
    plain = ["x" * 1000] * 1100
    content = written(["caf\udce9", *plain, "déjà", "th\udce9"], kind).encode(errors="surrogateescape")
    assert texts_in(content, kind) == [LEFT_OUT, *plain, "déjà", LEFT_OUT]
    assert texts_in(written([*plain, "déjà"], kind).encode("cp1252"), kind) == [*plain, LEFT_OUT]


def test_a_few_accents_outside_the_text_are_reported_too(target, tmp_path):
    data = tmp_path / "a.csv"
    data.write_bytes(("prompt,completion,topic\n" + "q,a,tea\n" * 20 + "q,a,café\n").encode("cp1252"))
    flags = {"model": target, "data": data, "source_column": "topic"}
    assert "--encoding" in extract.notes("preview", **flags)
    assert set(extract.json("preview", encoding="cp1252", **flags)["sources"]) == {"tea", "café"}


def test_a_stray_byte_in_the_header_hides_no_column(records_in):
    (record,) = records_in(b"sys\xfftem,prompt,completion\n" + "Sé breve,q,a\n".encode(), "csv")
    conversation = parse_record(record.fields(), DataSettings(model="unused", data=["unused"]))
    assert [message.content for message in conversation.messages] == ["Sé breve", "q", "a"]


@pytest.mark.parametrize(
    ("encoding", "texts"),
    [
        ("shift_jis", ["東京の天気はどうですか", "晴れです"]),
        ("gbk", ["今天天气怎么样", "很好"]),
        ("cp1251", ["Какая сегодня погода?", "Солнечно"]),
    ],
)
def test_another_legacy_encoding_must_be_named(encoding, texts, texts_in):
    content = written(texts, "csv").encode(encoding)
    assert texts_in(content, "csv") == [LEFT_OUT, LEFT_OUT]
    assert texts_in(content, "csv", encoding=encoding) == texts


@pytest.mark.parametrize(
    ("content", "kind", "encoding", "flags"),
    [
        ("Größe\nq\n", "csv", "cp1252", {"columns": ["text=Größe"]}),
        ('[{"text": "表"}]', "json", "shift_jis", {}),  # its second byte is a backslash
    ],
)
def test_a_file_that_the_wrong_encoding_makes_unreadable_names_the_flag(content, kind, encoding, flags, records_in):
    with pytest.raises(DFlashError, match="--encoding"):
        records_in(content.encode(encoding), kind, **flags)
    assert len(records_in(content.encode(encoding), kind, encoding=encoding, **flags)) == 1
