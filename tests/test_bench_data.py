"""tests/bench/data.py finds the benchmarks' questions in GSM8K. Made-up questions stand in for the real ones."""

import json

import pytest

from bench import data
from dflash_shared import DFlashError
from support.helpers import write_rows
from support.hub import HubDataset, parquet

QUESTIONS = [f"What is {n:04}" + " and" * (n % 20 + 30) + "?" for n in range(data.GSM8K_QUESTIONS)]
CARD = """---
configs:
- config_name: main
  data_files: [{split: train, path: "main/train-*"}, {split: test, path: "main/test-*"}]
- config_name: socratic
  data_files: [{split: train, path: "socratic/train-*"}]
---
"""
FILES = {
    "README.md": CARD.encode(),
    "main/train-0.parquet": parquet(question=QUESTIONS, answer=["4"] * len(QUESTIONS)),
    "main/test-0.parquet": parquet(question=["Of another split"], answer=["4"]),
    "socratic/train-0.parquet": parquet(question=["Of another config"], answer=["4"]),
}


def test_the_hub_id_gives_the_main_configs_training_split(tmp_path):
    reader = "import json; from bench import data; print(json.dumps(data.read_gsm8k(data.GSM8K)))"
    assert json.loads(HubDataset("openai/gsm8k", {"main": FILES}).output_of(reader, tmp_path)) == QUESTIONS


def test_a_file_must_hold_the_whole_training_split(tmp_path):
    rows = [{"question": question, "answer": "4"} for question in QUESTIONS]
    assert data.read_gsm8k(str(write_rows(tmp_path / "train.jsonl", rows))) == QUESTIONS
    with pytest.raises(DFlashError, match="1,319 different questions"):
        data.read_gsm8k(str(write_rows(tmp_path / "test.jsonl", rows[:1319])))


def test_no_question_is_both_trained_and_judged_on():
    stores = data.split_gsm8k(QUESTIONS)
    assert {name: len(questions) for name, questions in stores.items()} == {
        "corpus": 1024,
        "val": 160,
        "test": 500,
    }
    assert len({*stores["corpus"], *stores["val"], *stores["test"]}) == 1024 + 160 + 500
