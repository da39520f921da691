"""What earlier releases wrote still opens. `formats/` has one archive for each version; never rewrite one."""

import json
import shutil
import tarfile

import pytest

from dflash_shared import open_store
from support.helpers import ROOT, extract, read_lines, train

ARCHIVES = sorted((ROOT / "tests/formats").glob("*.tar.xz"))
assert ARCHIVES, "with no archives, the tests below would be skipped"


@pytest.fixture(params=ARCHIVES, ids=lambda file: file.name)
def expected(request, tmp_path, monkeypatch):
    """Unpacks an int4 store with an appended part, a run of 4 steps and its export, and what they gave."""
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return json.loads((tmp_path / "expected.json").read_text())


def test_the_store_reads_the_same(expected):
    assert extract.json("verify", "store")["ok"]
    for document, (tokens, last_state) in zip(open_store("store").documents(), expected["documents"], strict=True):
        assert document.tokens.tolist() == tokens
        assert document.hidden[-1].flatten().tolist() == pytest.approx(last_state, abs=1e-4)


def test_the_run_resumes_from_its_config_and_the_export_is_judged_the_same(expected, tmp_path):
    assert train.json("eval", "drafter", store="store", split="all", device="cpu")["steps"] == expected["steps"]
    losses = [line["loss"] for line in read_lines(tmp_path / "run/metrics.jsonl")]
    shutil.rmtree("run/checkpoints/step-0000004")
    train("run", config="run/config.toml")
    assert (tmp_path / "run/checkpoints/step-0000004").is_dir()  # or the losses below would be the archive's own
    assert [line["loss"] for line in read_lines(tmp_path / "run/metrics.jsonl")] == pytest.approx(losses, rel=1e-4)
