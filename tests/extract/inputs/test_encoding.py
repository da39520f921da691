"""Text is read in the encoding that it has, and a bad byte costs no more than its own row."""

import csv
import io
import json
import random

import pytest

from dflash_extract.chat.shapes import recognise
from dflash_extract.inputs.files import read_rows
from dflash_extract.inputs.sources import DataFile
from dflash_extract.settings import DataSettings
from dflash_shared import DFlashError

KINDS = ["jsonl", "json", "csv"]
PLAIN = ["What is 14 plus 9?", "Tell a story.", "ok"]
WESTERN = ["café", "5 €", "“Hello”", "It\u2019s", "Größe", "„groß“ ist es", "« café\u00a0» à côté", "ação", "25 °C"]
ANY_SCRIPT = [*WESTERN, "東京の天気", "😀", "Солнечно"]
WARNING = "is read as Windows-1252"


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
def rows_in(tmp_path):
    def read(content, kind, **flags):
        file = tmp_path / f"a.{kind}"
        file.write_bytes(content)
        settings = DataSettings(model="unused", data=[str(file)], **flags)
        return [row.fields() for row in read_rows([DataFile(file.name, file)], settings)]

    return read


@pytest.fixture
def texts_in(rows_in):
    return lambda *args, **flags: [row["text"] for row in rows_in(*args, **flags)]


@pytest.mark.parametrize("kind", KINDS)
def test_unicode_is_read_with_and_without_a_byte_order_mark(kind, texts_in, capsys):
    for encoding in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"):
        for mark in ("", "\ufeff"):
            assert texts_in((mark + written(ANY_SCRIPT, kind)).encode(encoding), kind) == ANY_SCRIPT
    assert not capsys.readouterr().err


@pytest.mark.parametrize("kind", KINDS)
def test_short_western_files_are_read_with_a_warning(kind, texts_in, capsys):
    generator = random.Random(0)
    for _ in range(60):
        texts = [*mostly_plain(generator, WESTERN), "é"]
        assert texts_in(written(texts, kind).encode("cp1252"), kind) == texts
        assert WARNING in capsys.readouterr().err
    assert texts_in(written(["5 €"], kind).encode("cp1252"), kind) == ["5 €"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_stray_byte_changes_no_other_row(kind, texts_in):
    generator = random.Random(0)
    for stray in range(0x80, 0x100):
        texts = mostly_plain(generator, generator.choice([PLAIN, ANY_SCRIPT]))
        hit = generator.randrange(len(texts))
        damaged = bytearray(texts[hit].encode())
        damaged.insert(generator.randint(0, len(damaged)), stray)  # perhaps inside a character
        texts[hit] = damaged.decode(errors="surrogateescape")
        found = texts_in(written(texts, kind).encode(errors="surrogateescape"), kind)
        del found[hit], texts[hit]
        assert found == texts


@pytest.mark.parametrize("kind", KINDS)
def test_a_stray_byte_in_a_megabyte_of_ascii_leaves_later_utf8_alone(kind, texts_in, capsys):
    texts = ["caf\udce9", *["x" * 1000] * 1100, "déjà"]
    assert texts_in(written(texts, kind).encode(errors="surrogateescape"), kind) == texts
    assert not capsys.readouterr().err


@pytest.mark.parametrize("is_cut", [False, True], ids=["a stray byte in the head", "a character across its end"])
def test_a_file_that_begins_as_utf8_stays_so_whatever_comes_later(is_cut, texts_in, monkeypatch):
    texts = ["café", "thé", "x" if is_cut else "caf\udce9", "last é", *["bad \udce9"] * 9]
    content = written(texts, "jsonl").encode(errors="surrogateescape")
    monkeypatch.setattr("dflash_extract.inputs.files._HEAD_BYTES", content.index(b"last") + (6 if is_cut else 0))
    assert texts_in(content, "jsonl") == texts


def test_a_stray_byte_in_the_header_hides_no_column(rows_in):
    (row,) = rows_in(b"sys\xfftem,prompt,completion\n" + "Sé breve,q,a\n".encode(), "csv")
    conversation = recognise(row, DataSettings(model="unused", data=["unused"]))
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
    with pytest.raises(DFlashError, match="--encoding"):
        texts_in(content, "csv")
    assert texts_in(content, "csv", encoding=encoding) == texts
