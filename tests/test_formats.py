"""What earlier releases wrote still opens. `formats/` has one archive for each version; never rewrite one."""

import json
import shutil
import tarfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from dflash_shared import open_store
from dflash_shared.store import layout
from support.helpers import (
    ROOT,
    branching_rows,
    extract,
    make_target,
    read_lines,
    snapshot,
    token_rows,
    train,
    write_rows,
)

ARCHIVES = sorted((ROOT / "tests/formats").glob("*.tar.xz"))
assert ARCHIVES, "with no archives, the tests below would be skipped"


@pytest.fixture(params=ARCHIVES, ids=lambda file: file.name)
def expected(request, tmp_path, monkeypatch):
    """Unpacks an int4 store with an appended part, a run of 4 steps and its export, and what they gave."""
    monkeypatch.chdir(tmp_path)
    return unpacked(request.param, tmp_path)


def unpacked(file, folder):
    with tarfile.open(file) as archive:
        archive.extractall(folder, filter="data")
    return json.loads((folder / "expected.json").read_text())


def test_the_store_reads_the_same(expected):
    require_same_documents(expected)


def test_a_store_with_bits_reads_the_same(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected = unpacked(ROOT / "tests/formats/bits/2.tar.xz", tmp_path)
    assert extract.json("info", "store")["bits"] == 2
    require_same_documents(expected)


def require_same_documents(expected):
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


def test_the_run_is_exported_as_it_was(expected):
    train("export", "run", out="again")
    torch.testing.assert_close(load_file("again/model.safetensors"), load_file("drafter/model.safetensors"))


def test_the_store_takes_more_data(expected, tmp_path):
    before = [document.hidden for document in open_store("store").documents("train")]
    target = make_target(tmp_path / "tiny", hidden_size=16)
    data = write_rows(tmp_path / "more.jsonl", token_rows(3, seed=7))
    extract("run", model=target, data=data, store="store", append=True, device="cpu", val_fraction=0)
    assert extract.json("verify", "store")["ok"]
    after = [document.hidden for document in open_store("store").documents("train")]
    assert len(after) == len(before) + 3
    torch.testing.assert_close(after[: len(before)], before, rtol=0, atol=0)


@pytest.mark.parametrize("coding", [{"codec": "int2"}, {"bits": 2}], ids=["int2", "bits"])
def test_the_store_is_converted_and_names_its_sources(expected, coding):
    before = extract.json("info", "store")
    after = extract.json("convert", "store", "small", **coding)
    assert after["format_version"] == before["format_version"] and extract.json("verify", "small")["ok"]
    assert after["sources"] == before["sources"]
    assert sum(source["tokens"] for source in after["sources"].values()) == before["tokens"]


def test_the_run_goes_on_in_a_new_one(expected):
    train("run", from_checkpoint="run:2", store="store", out="next", steps=4, log_every=1, device="cpu")
    losses = [line["loss"] for line in read_lines(Path("run/metrics.jsonl"))]
    assert [line["loss"] for line in read_lines(Path("next/metrics.jsonl"))] == pytest.approx(losses[2:], rel=1e-4)


@pytest.fixture
def sampled(tmp_path, monkeypatch):
    """The store of `2.tar.xz`, with runs and a sweep of format 1 that have a sampled softmax and Muon."""
    monkeypatch.chdir(tmp_path)
    unpacked(ROOT / "tests/formats/2.tar.xz", tmp_path)
    unpacked(ROOT / "tests/formats/sampled/1.tar.xz", tmp_path)


def losses_of(run):
    return [line["loss"] for line in read_lines(Path(run, "metrics.jsonl"))]


def test_a_run_with_the_corrected_sampled_softmax_resumes_as_it_was(sampled):
    losses = losses_of("corrected")
    shutil.rmtree("corrected/checkpoints/step-0000004")
    assert "warning" not in train.notes("run", config="corrected/config.toml")
    assert Path("corrected/checkpoints/step-0000004").is_dir()
    assert losses_of("corrected") == pytest.approx(losses, rel=1e-4)
    assert json.loads(Path("corrected/run.json").read_text())["format_version"] == 2


def test_a_run_with_the_uncorrected_one_resumes_corrected_and_says_so(sampled):
    assert "began with" not in train.notes("run", config="uncorrected/config.toml")  # it is finished
    before = losses_of("uncorrected")
    shutil.rmtree("uncorrected/checkpoints/step-0000004")
    assert "began with an uncorrected sampled softmax" in train.notes("run", config="uncorrected/config.toml")
    after = losses_of("uncorrected")
    assert after[:2] == before[:2]
    # These drafters are all but untrained, so they have about one loss, which the uncorrected sample understated.
    assert after[2:] == pytest.approx(losses_of("corrected")[2:], abs=0.05)
    assert before[2] < losses_of("corrected")[2] - 0.5


def test_a_sweep_keeps_its_runs(sampled):
    before = snapshot(Path("sweep/runs"))
    notes = train.notes("sweep", "sweep.toml", out="sweep")
    assert "keep muon_ns_steps=5" in notes
    assert "biased" not in notes  # its runs were corrected
    assert snapshot(Path("sweep/runs")) == before
    assert {row["variant"] for row in train.json("report", "sweep")["rows"]} == {"loss=kl", "loss=ce"}


def test_a_store_that_was_begun_in_format_1_is_resumed_and_repaired_in_it(target, tmp_path):
    flags = {"model": target, "data": write_rows(tmp_path / "d.jsonl", branching_rows(30)), "store": tmp_path / "s"}
    with mock.patch.object(layout, "FORMAT_VERSION", 1):
        facts = extract.json("run", shard_tokens=400, **flags)
    assert facts["stored_tokens"] == facts["tokens"] and not (tmp_path / "s/train/answers").exists()
    whole = snapshot(tmp_path / "s")
    for key in ("commits/complete.json", "commits/train-000001.json", "train/documents/c/0/0"):
        (tmp_path / "s" / key).unlink()
    extract("run", shard_tokens=400, **flags)
    assert snapshot(tmp_path / "s") == whole

    (tmp_path / "s/zarr.json").unlink()
    (tmp_path / "s/commits/plan.json").write_text("cut")
    extract("run", shard_tokens=400, **flags)
    assert snapshot(tmp_path / "s") == whole
