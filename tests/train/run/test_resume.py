import os
import shutil
import tarfile

import pytest

from dflash_shared import DFlashError
from dflash_shared.storage.sealed import sealed, unsealed
from dflash_train.drafter.kinds import DRAFTERS
from dflash_train.training.step import Trainer
from support.helpers import ROOT, SMALL_DRAFTER, read_lines, results, train


@pytest.mark.parametrize(("optimizer", "kind"), [("adamw", "dflash"), *(("muon", kind) for kind in DRAFTERS)])
def test_the_same_command_resumes_to_the_same_bits(store, optimizer, kind, tmp_path, monkeypatch, no_estimate):
    flags = SMALL_DRAFTER | {"store": store.path, "device": "cpu", "drafter": kind, "optimizer": optimizer}
    flags |= {"steps": 7, "checkpoint_every": 3, "log_every": 2, "eval_documents": 2}
    train("run", out=tmp_path / "whole", **flags)
    assert read_lines(tmp_path / "whole/metrics.jsonl")[-1]["epoch"] > 1  # so a resumed run must shuffle anew

    steps_begun = []
    real_step = Trainer.step

    def fifth_fails(trainer, step, rows):
        steps_begun.append(step)
        if len(steps_begun) == 5:
            raise DFlashError("power cut")
        return real_step(trainer, step, rows)

    monkeypatch.setattr(Trainer, "step", fifth_fails)
    assert "power cut" in train.refusal("run", out=tmp_path / "cut", **flags)
    with (tmp_path / "cut/metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "lo')
    train("run", out=tmp_path / "cut", prefetch=0, **flags)

    assert steps_begun == [1, 2, 3, 4, 5, 4, 5, 6, 7]  # step 4 was logged but not saved
    assert results(tmp_path / "cut") == results(tmp_path / "whole")
    assert sorted(os.listdir(tmp_path / "cut/checkpoints")) == ["step-0000006", "step-0000007"]


@pytest.mark.slow
def test_a_resume_keeps_a_setting_whose_default_has_changed_and_no_other(store, tmp_path):
    flags = SMALL_DRAFTER | {"store": store.path, "out": tmp_path, "steps": 4, "checkpoint_every": 2}
    train("run", train_vocab=0, muon_ns_steps=5, no_local_start=True, loss="ce", **flags)
    unbroken = results(tmp_path)
    shutil.rmtree(tmp_path / "checkpoints/step-0000004")
    assert "--loss ce (now kl)" in train.refusal("run", **flags)
    assert "--muon-ns-steps 5 (now 3)" in train.refusal("run", loss="ce", muon_ns_steps=3, **flags)
    assert "resuming" in train.notes("run", loss="ce", **flags)
    assert results(tmp_path) == unbroken


def test_a_run_whose_release_selected_other_documents_keeps_its_steps_at_every_resume(store, tmp_path, no_estimate):
    flags = SMALL_DRAFTER | {"store": store.path, "out": tmp_path, "checkpoint_every": 1, "eval_every": 0}
    train("run", steps=2, **flags)
    run = unsealed((tmp_path / "run.json").read_bytes())
    run["data"]["documents"] += 1  # as if it had trained on a duplicate, and its --epochs had given 2 steps
    (tmp_path / "run.json").write_text(sealed(run))
    for _ in range(2):
        shutil.rmtree(tmp_path / "checkpoints/step-0000002")
        assert "an earlier release began this run" in train.notes("run", epochs=3, **flags)
        assert read_lines(tmp_path / "metrics.jsonl")[-1]["step"] == 2


@pytest.mark.slow
def test_a_released_checkpoint_with_a_sharded_optimizer_resumes(tmp_path, monkeypatch):
    """Release 0.1.0 took 4 steps with `--workers 2 --fsdp --optimizer muon`. The second step's checkpoint is kept."""
    with tarfile.open(ROOT / "tests/formats/1.tar.xz") as archive:  # for its store
        archive.extractall(tmp_path, filter="data")
    shutil.rmtree(tmp_path / "run")
    with tarfile.open(ROOT / "tests/formats/fsdp/1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    released = read_lines(tmp_path / "run/metrics.jsonl")
    train("run", config="run/config.toml", workers=1)
    resumed = read_lines(tmp_path / "run/metrics.jsonl")
    assert resumed[:2] == released[:2]  # with their timings, so they were not taken again
    assert [line["loss"] for line in resumed] == pytest.approx([line["loss"] for line in released], rel=1e-4)
