"""No damaged file is read as data, `verify` finds each one, and the same command again repairs it."""

import json
import random
import re
import shutil
from types import SimpleNamespace

import pytest
import torch

from dflash_extract.commands.verify import verify
from dflash_extract.plan import plan, steps
from dflash_extract.settings import VerifySettings
from dflash_extract.write import writer
from dflash_shared import DFlashError, open_store
from dflash_shared.store import records
from support.full_disk import files_limited_to
from support.helpers import SMALL_DRAFTER, extract, make_target, snapshot, token_rows, train, write_rows

DAMAGES = ["delete", "cut", "flip"]


@pytest.fixture(scope="module")
def flags(shared, target):
    data = write_rows(shared / "few.jsonl", token_rows(5))
    options = {"layers": "0,2", "shard_tokens": 90, "val_fraction": 0.2, "top_k": 4, "codec": "int4"}
    return {"model": target, "data": data} | options


@pytest.fixture(scope="module")
def clean(shared, flags):
    extract("run", store=shared / "clean", **flags)
    return shared / "clean"


@pytest.fixture
def copy(clean, tmp_path):
    return shutil.copytree(clean, tmp_path / "s")


def spoil(file, damage, generator):
    content = bytearray(file.read_bytes())
    file.unlink()
    if damage == "cut":
        file.write_bytes(content[: generator.randrange(len(content))])
    if damage == "flip":
        content[generator.randrange(len(content))] ^= 1 << generator.randrange(8)
        file.write_bytes(content)


def everything(path):
    """All that training can read."""
    store = open_store(path)
    tensors = [store.token_counts(), *store.mean_and_std(store.layers)]
    tensors += [end.weight for end in store.embedding_and_lm_head(torch.device("cpu"), torch.float32)]
    for document in store.documents():
        tensors += [document.tokens, document.loss_mask, document.hidden]
        tensors += [document.teacher_ids, document.teacher_logprobs]
    tensors += [store.answers(split) for split in ("train", "val")]
    tensors += store.conversations("all")
    return store.manifest, [tensor.tolist() for tensor in tensors]


@pytest.mark.slow
@pytest.mark.parametrize("damage", DAMAGES)
def test_every_file_is_checked(clean, copy, damage):
    expected = everything(clean)
    generator = random.Random(damage)
    keys = sorted(set(snapshot(clean)) - {".lock"})
    assert {"zarr.json", "commits/complete.json", "codec/scale/c/0/0", "val/hidden/2/c/0/0"} < set(keys)
    for key in keys:
        spoil(copy / key, damage, generator)
        report = verify(str(copy), VerifySettings())  # building the command line each time would double this test
        assert not report["ok"]
        assert [problem["files"] for problem in report["problems"]] == [[f"{copy}/{key}"]]
        # Reading needs neither the groups' empty descriptions nor the shards' own records.
        if re.fullmatch(r"commits/\w+-\d+.json|(\w+|\w+/hidden)/zarr.json", key):
            assert everything(copy) == expected
        else:
            with pytest.raises(DFlashError, match=re.escape(key)):
                everything(copy)
        shutil.copy(clean / key, copy / key)


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize(
    "key",
    [
        "zarr.json",
        "commits/plan.json",
        "commits/train-000001.json",
        "commits/complete.json",
        "codec/scale/c/0/0",
        "train/tokens/c/1",
        "train/hidden/2/c/1/0",
    ],
)
def test_the_same_command_repairs_that_file_alone(clean, copy, flags, key, damage):
    spoil(copy / key, damage, random.Random(key))
    bystander = copy / "train/hidden/0/c/0/0"
    before = bystander.stat()
    extract("run", store=copy, **flags)
    assert snapshot(copy) == snapshot(clean)
    after = bystander.stat()
    assert (after.st_ino, after.st_mtime_ns) == (before.st_ino, before.st_mtime_ns)


def test_a_repair_with_other_settings_writes_nothing(copy, flags):
    (copy / "zarr.json").unlink()
    for words in ("--top-k 4 (now 3)", "does not reproduce it"):
        before = snapshot(copy)
        assert words in extract.refusal("run", store=copy, **flags | {"top_k": 3})
        assert snapshot(copy) == before
        spoil(copy / "commits/plan.json", "flip", random.Random(0))


@pytest.mark.parametrize("key", ["zarr.json", "commits/plan.json", "target/embedding/c/0/0"])
def test_a_repair_works_with_other_versions_and_other_rounding(clean, copy, flags, key, monkeypatch):
    (copy / key).unlink()
    measure = steps.measure

    def measure_other_rounding(manifest, sample, source):
        return measure(manifest, sample, lambda some: ((rows, 1.001 * states) for rows, states in source(some)))

    monkeypatch.setattr(plan, "metadata", SimpleNamespace(version=lambda _: "99"))
    monkeypatch.setattr(steps, "measure", measure_other_rounding)
    extract("run", store=copy, **flags)
    assert extract.json("verify", copy)["ok"]
    assert snapshot(copy / "codec") == snapshot(clean / "codec")


def test_training_stops_and_names_the_file(copy, tmp_path):
    spoil(copy / "train/hidden/2/c/1/0", "flip", random.Random(0))
    assert "train/hidden/2/c/1/0" in train.refusal("run", store=copy, out=tmp_path / "r", **SMALL_DRAFTER)
    assert not (tmp_path / "r/checkpoints").exists()


def test_verify_names_every_bad_shard_even_when_intact_files_changed_places(copy):
    shutil.copy(copy / "train/hidden/2/c/0/0", copy / "train/hidden/0/c/0/0")
    (copy / "val/teacher_ids/c/0/0").unlink()
    assert [problem["record"] for problem in extract.problems(copy)] == ["train-000000", "val-000000"]


@pytest.mark.parametrize("array", ["hidden/0", "teacher_ids"])
def test_the_target_shows_wrong_content_that_checksums_cannot(clean, copy, target, array):
    assert extract.json("verify", clean, model=target) == {"ok": True, "problems": [], "documents_recomputed": 5}
    key = f"train/{array}/c/1/0"
    (copy / key).write_bytes((copy / f"train/{array}/c/0/0").read_bytes())
    record = json.loads((copy / "commits/train-000001.json").read_text())["body"]
    record["files"][key] = records.stamp((copy / key).read_bytes())
    (copy / "commits/train-000001.json").write_bytes(records.seal(record))
    assert extract.json("verify", copy)["ok"]
    problems = extract.problems(copy, model=target)
    assert problems
    for problem in problems:
        assert f"{copy}/{key}" in problem["files"]
        assert "few.jsonl line" in problem["cause"]


def test_verify_with_another_model(clean, tmp_path):
    assert "other weights" in extract.refusal("verify", clean, model=make_target(tmp_path, seed=1))
    assert "no store at" in extract.refusal("verify", tmp_path)


def test_a_write_that_fails_is_an_error_and_resumes(clean, flags, tmp_path):
    with files_limited_to(10_000):
        error = extract.refusal("run", store=tmp_path / "s", **flags)
    assert "cannot write" in error and "File too large" in error
    extract("run", store=tmp_path / "s", **flags)
    assert snapshot(tmp_path / "s") == snapshot(clean)


def test_a_store_that_cannot_fit_is_refused_before_the_weights_load(flags, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "free_bytes", lambda _: 2000)
    monkeypatch.setattr("dflash_extract.checkpoint.loading.load_model", None)
    assert "its disk has 2.0 kB free" in extract.refusal("run", store=tmp_path / "s", **flags)
    assert not list(tmp_path.iterdir())
