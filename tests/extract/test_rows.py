import gzip
import json

import pytest

from dflash_extract.rows import read_rows
from helpers import chat

ROWS = [chat("Café?\u2028", "Oui") | {"id": 1}, {"input_ids": [4, 5], "loss_mask": [0, 1], "id": "two"}]
CLEAN = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS).encode()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.jsonl", CLEAN),
        ("bom.jsonl", b"\xef\xbb\xbf" + CLEAN),
        ("crlf.jsonl", CLEAN.replace(b"\n", b"\r\n")),
        ("blank.jsonl", b"\n" + CLEAN.replace(b"\n", b"\n \n")),
        ("unended.jsonl", CLEAN.rstrip()),
        ("packed.jsonl.gz", gzip.compress(CLEAN)),
        ("my chats [1].txt", CLEAN),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_rows(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    assert [row.fields for row in read_rows(tmp_path / name)] == ROWS


def test_line_numbers_count_blank_lines(tmp_path):
    (tmp_path / "d.jsonl").write_bytes(b"\n\n" + CLEAN)
    assert [row.line for row in read_rows(tmp_path / "d.jsonl")] == [3, 4]
