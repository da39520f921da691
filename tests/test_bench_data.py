"""tests/bench/data.py finds the benchmarks' questions in GSM8K. Made-up questions stand in for the real ones."""

import hashlib
import io
import json
import os
import subprocess
import sys
from urllib.parse import parse_qs, unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bench import data
from dflash_shared import DFlashError
from support.helpers import ROOT, write_rows
from support.mocks import serving

QUESTIONS = [f"What is {n:04}" + " and" * (n % 20 + 30) + "?" for n in range(data.GSM8K_QUESTIONS)]
COMMIT = "a" * 40
CARD = """---
configs:
- config_name: main
  data_files: [{split: train, path: "main/train-*"}, {split: test, path: "main/test-*"}]
- config_name: socratic
  data_files: [{split: train, path: "socratic/train-*"}]
---
"""


def parquet(questions):
    sink = io.BytesIO()
    pq.write_table(pa.table({"question": questions, "answer": ["4"] * len(questions)}), sink)
    return sink.getvalue()


FILES = {
    "README.md": CARD.encode(),
    "main/train-0.parquet": parquet(QUESTIONS),
    "main/test-0.parquet": parquet(["Of another split"]),
    "socratic/train-0.parquet": parquet(["Of another config"]),
}


def entry(path):
    if path not in FILES:
        return {"type": "directory", "path": path, "oid": COMMIT}
    return {"type": "file", "path": path, "size": len(FILES[path]), "oid": hashlib.sha1(FILES[path]).hexdigest()}


def hub(method, target, body, headers):
    """Answer as the Hub would for a dataset `openai/gsm8k` that holds FILES."""
    url = urlsplit(target)
    path = unquote(url.path)
    known = sorted([*FILES, "main", "socratic"])
    if path.startswith("/datasets/openai/gsm8k/resolve/"):
        name = path.split("/", 6)[6]
        if name in FILES:
            first, _, last = headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
            end = int(last) + 1 if last else None
            status = 206 if "Range" in headers else 200
            return status, FILES[name][int(first) : end], {"X-Repo-Commit": COMMIT, "ETag": entry(name)["oid"]}
    elif path.startswith("/api/datasets/openai/gsm8k/tree/"):
        folder = "".join(path.split("/", 7)[7:])
        below = [name for name in known if name.startswith(f"{folder}/".lstrip("/"))]
        if "recursive=true" not in url.query.lower():
            below = [name for name in below if name.rpartition("/")[0] == folder]
        if below:
            return 200, [entry(name) for name in below]
    elif path.startswith("/api/datasets/openai/gsm8k/paths-info/"):
        return 200, [entry(name) for name in parse_qs(body.decode())["paths"] if name in known]
    elif path.startswith("/api/datasets/openai/gsm8k"):
        return 200, {"id": "openai/gsm8k", "sha": COMMIT, "siblings": [{"rfilename": name} for name in FILES]}
    return 404, {}, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT}


def test_the_hub_id_gives_the_main_configs_training_split(tmp_path):
    # The Hub's client reads its address when it is imported, so this needs a process of its own.
    reader = "import json; from bench import data; print(json.dumps(data.read_gsm8k(data.GSM8K)))"
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    with serving(hub) as url:
        environment |= {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path), "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
        command = [sys.executable, "-c", reader]
        done = subprocess.run(command, env=environment, cwd=ROOT / "tests", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == QUESTIONS


def test_a_file_must_hold_the_whole_training_split(tmp_path):
    rows = [{"question": question, "answer": "4"} for question in QUESTIONS]
    assert data.read_gsm8k(str(write_rows(tmp_path / "train.jsonl", rows))) == QUESTIONS
    with pytest.raises(DFlashError, match="1,319 different questions"):
        data.read_gsm8k(str(write_rows(tmp_path / "test.jsonl", rows[:1319])))


def test_no_question_is_both_trained_and_judged_on():
    stores = data.split_gsm8k(QUESTIONS)
    assert {name: len(questions) for name, questions in stores.items()} == {
        "corpus": 1024,
        "few": 16,
        "val": 160,
        "test": 500,
    }
    assert len({*stores["corpus"], *stores["val"], *stores["test"]}) == 1024 + 160 + 500
