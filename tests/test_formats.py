"""What earlier releases wrote still opens. `formats/` has one archive for each version; never rewrite one."""

import hashlib
import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
import xarray
from safetensors.torch import load_file

from dflash_shared import conversations, open_store
from dflash_shared.storage.sealed import sealed, unsealed
from dflash_shared.store import layout
from dflash_train.evaluation.matching import answer_spans
from support.conversations import contents
from support.edits import read_back
from support.helpers import (
    ROOT,
    SMALL_DRAFTER,
    arguments,
    extract,
    make_target,
    read_lines,
    snapshot,
    token_rows,
    train,
    write_rows,
)
from support.pictures import make_vision_target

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


def test_an_edited_store_with_images_reads_the_same_and_knows_its_pictures(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    require_same_documents(unpacked(ROOT / "tests/formats/images/3.tar.xz", tmp_path))
    model = make_vision_target(tmp_path / "tiny", "qwen3_vl")
    assert extract.json("verify", "store", model=model, data="rows.jsonl")["documents_recomputed"] == 3
    assert extract.json("remove", "store", data="rows.jsonl", model=model, yes=True)["documents"] == 2


def test_a_dspine_run_with_default_noise_resumes_and_its_export_is_judged_the_same(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected = unpacked(ROOT / "tests/formats/dspine/2.tar.xz", tmp_path)
    assert train.json("eval", "drafter", store="store", split="all")["loss"] == pytest.approx(
        expected["loss"], rel=1e-4
    )
    losses = losses_of("run")
    shutil.rmtree("run/checkpoints/step-0000004")
    train("run", **expected["flags"])
    assert Path("run/checkpoints/step-0000004").is_dir()
    assert losses_of("run") == pytest.approx(losses, rel=1e-4)


def require_same_documents(expected):
    assert extract.json("verify", "store")["ok"]
    for document, (tokens, last_state) in zip(open_store("store").documents(), expected["documents"], strict=True):
        assert document.tokens.tolist() == tokens
        assert document.hidden[-1].flatten().tolist() == pytest.approx(last_state, abs=1e-4)


def test_the_export_is_judged_the_same_but_that_each_answer_counts_once(expected, monkeypatch):
    answers = {
        (start, *document.tokens[:stop].tolist())
        for document in open_store("store")
        for start, stop in answer_spans(document.loss_mask)
    }
    flags = {"store": "store", "split": "all", "device": "cpu"}
    assert train.json("eval", "drafter", **flags)["tokens"] == sum(len(each) - 2 - each[0] for each in answers)
    monkeypatch.setattr(conversations, "repeats", lambda answers, _: np.zeros(len(answers), bool))
    assert train.json("eval", "drafter", **flags)["steps"] == expected["steps"]


def test_the_run_resumes_from_its_config(expected, tmp_path):
    losses = [line["loss"] for line in read_lines(tmp_path / "run/metrics.jsonl")]
    shutil.rmtree("run/checkpoints/step-0000004")
    train("run", config="run/config.toml")
    assert (tmp_path / "run/checkpoints/step-0000004").is_dir()  # or the losses below would be the archive's own
    assert [line["loss"] for line in read_lines(tmp_path / "run/metrics.jsonl")] == pytest.approx(losses, rel=1e-4)


@pytest.mark.slow
def test_a_run_of_todays_format_resumes_without_a_setting_that_came_later(store, tmp_path):
    flags = {"store": store.path, "out": tmp_path / "run", "steps": 2} | SMALL_DRAFTER
    train("run", **flags)
    file = tmp_path / "run/run.json"
    run = unsealed(file.read_bytes())
    del run["settings"]["causal_sliding"]
    file.write_text(sealed(run))
    shutil.rmtree(tmp_path / "run/checkpoints/step-0000002")
    train("run", **flags)
    assert (tmp_path / "run/checkpoints/step-0000002").is_dir()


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


@pytest.mark.parametrize(
    "coding", [{"codec": "int2"}, pytest.param({"bits": 2}, marks=pytest.mark.slow)], ids=["int2", "bits"]
)
def test_the_store_is_converted_and_names_its_sources(expected, coding):
    before = extract.json("info", "store")
    after = extract.json("convert", "store", "small", **coding)
    assert after["format_version"] == layout.FORMAT_VERSION and extract.json("verify", "small")["ok"]
    old, new = open_store("store"), open_store("small")
    assert contents(new) == contents(old)
    assert new.conversations("all").ids.tolist() == old.conversations("all").ids.tolist()
    assert after["sources"] == before["sources"]
    assert sum(source["tokens"] for source in after["sources"].values()) == before["tokens"]


@pytest.mark.filterwarnings("ignore:Object at")  # of `commits/`
def test_a_source_is_removed_from_the_store(expected):
    before = read_back("store")
    name = before[0][1]
    extract("remove", "store", source=name, yes=True)
    assert read_back("store") == [document for document in before if document[1] != name] != []
    assert extract.json("verify", "store")["ok"]
    assert xarray.open_datatree("store", engine="zarr", consolidated=False)["target/embedding"].dims[0] == "vocabulary"
    assert "documents have been removed" in train.refusal("run", config="run/config.toml")


def test_the_store_gives_its_tokens_to_a_new_one(expected, tmp_path):
    extract("run", model=make_target(tmp_path / "tuned", seed=1), data="store", store="new", device="cpu")
    assert [each[:3] for each in read_back("new")] == [each[:3] for each in read_back("store")]


def test_the_run_is_continued_in_a_new_one(expected):
    flags = {"store": "store", "out": "next", "steps": 4, "log_every": 1, "checkpoint_every": 1, "device": "cpu"}
    for _ in ("at first", "resumed"):
        train("run", from_checkpoint="run:2", **flags)
        assert losses_of("next") == pytest.approx(losses_of("run")[2:], rel=1e-4)
        shutil.rmtree("next/checkpoints/step-0000004")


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


@pytest.mark.slow
def test_a_sweep_keeps_its_runs(sampled):
    before = snapshot(Path("sweep/runs"))
    notes = train.notes("sweep", "sweep.toml", out="sweep")
    (warning,) = [line for line in notes.splitlines() if "an earlier release planned keep " in line]
    kept = set(warning.partition(" keep ")[2].partition(";")[0].split())
    assert kept == {
        "muon_ns_steps=5",
        "muon_momentum=0.95",
        "noise_start=0.05",
        "noise_scale=absolute",
    }
    assert "biased" not in notes  # its runs were corrected
    after = snapshot(Path("sweep/runs"))
    assert {name: after[name] for name in after if not name.endswith("/.lock")} == before  # they are only judged again
    assert {row["variant"] for row in train.json("report", "sweep")["rows"]} == {"loss=kl", "loss=ce"}


@pytest.fixture
def commands(expected, tmp_path):
    """Write the archive's data files again, and return the command that made each part of its store."""
    store = open_store("store")
    for number, source in enumerate(store.manifest.sources):
        rows = {}
        for split in layout.SPLITS:
            for entry, document in zip(store.index(split), store.documents(split), strict=True):
                if entry["source"] == number:
                    mask = document.loss_mask.int().tolist()
                    rows[entry["line"]] = {"input_ids": document.tokens.tolist(), "loss_mask": mask}
        write_rows(tmp_path / source.file, [rows[line] for line in sorted(rows)])
    target = make_target(tmp_path / "tiny", hidden_size=16)
    commands = []
    for part in store.parts:
        flags = {name: part.manifest.settings[name] for name in ("top_k", "val_fraction", "shard_tokens")}
        words = arguments("run", model=target, store="store", layers="0,2", device="cpu", **flags)
        for source in part.manifest.sources:
            words += ["--data", f"{source.source_name}={source.file}"]
        commands.append(words + ["--append"] * bool(commands))
    return commands


def test_the_store_is_resumed_in_its_format(expected, commands):
    before = extract.json("info", "store")
    for part, command in zip(("store", "store/appended/1"), commands, strict=True):
        for key in ("commits/complete.json", "commits/train-000000.json", "train/hidden/0/c/0/0"):
            Path(part, key).unlink()
        extract(*command)
    after = extract.json("info", "store")
    assert all(after[fact] == before[fact] for fact in ("id", "format_version", "splits", "complete"))
    require_same_documents(expected)


def test_a_damaged_file_of_the_stores_plan_needs_a_copy_but_for_the_manifest(commands):
    released = snapshot(Path("store")) | {".lock": hashlib.sha256().hexdigest()}  # before any of today's code writes
    for part, command in zip(("store", "store/appended/1"), commands, strict=True):
        for key in ("commits/plan.json", "train/tokens/c/0", "train/hidden/0/zarr.json"):
            file = Path(part, key)
            content = file.read_bytes()
            file.write_bytes(b"cut")
            assert "from a copy, or repair it with the release that wrote it" in extract.refusal(*command)
            assert [problem["files"] for problem in extract.problems("store")] == [[str(file)]]
            file.write_bytes(content)
        Path(part, "zarr.json").write_bytes(b"cut")
        extract(*command)
        assert snapshot(Path("store")) == released

    for key in ("commits/plan.json", "zarr.json"):
        Path("store", key).unlink()
    before = snapshot(Path("store"))
    assert "is not a store" in extract.refusal(*commands[0])
    assert snapshot(Path("store")) == before


def test_a_grown_file_keeps_its_name_and_its_held_out_conversations(commands):
    before = open_store("store")
    source = before.manifest.sources[0]
    rows = read_lines(Path(source.file))
    longer = [{"input_ids": row["input_ids"] + [7, 8, 9], "loss_mask": row["loss_mask"] + [0, 1, 1]} for row in rows]
    write_rows(Path(source.file), rows + longer)
    held = (before.index("val")["source"] == 0).sum()
    flags = {"val_fraction": 0, "device": "cpu", "append": True}
    extract("run", model="tiny", data=source.file, store="store", **flags)
    after = open_store("store")
    assert len(after) == len(before) + len(rows) and after.manifest.sources[-1].name == source.source_name
    assert held and len(after.index("val")) == len(before.index("val")) + held
