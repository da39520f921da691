import os
import shutil
import tarfile

import pytest

from dflash_shared import DFlashError
from dflash_train.drafter.kinds import DRAFTERS
from dflash_train.settings import TrainSettings
from dflash_train.training.step import Trainer
from dflash_train.training.train import _rows_in_a_step
from support.helpers import ROOT, SMALL_DRAFTER, read_lines, results, train


@pytest.mark.parametrize(("optimizer", "kind"), [("adamw", "dflash"), *(("muon", kind) for kind in DRAFTERS)])
def test_the_same_command_resumes_to_the_same_bits(store, optimizer, kind, tmp_path, monkeypatch, no_account):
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


def test_a_resume_takes_the_settings_that_are_not_given_from_the_run(store, tmp_path):
    flags = SMALL_DRAFTER | {"epochs": 1, "loss": "ce", "lr": 0.02, "seed": 3, "layers": "4,0", "drafter": "dspark"}
    free = {"store": store.path, "out": tmp_path, "checkpoint_every": 2, "keep_checkpoints": 9}
    train("run", **flags, **free)
    unbroken = results(tmp_path)
    shutil.rmtree(max((tmp_path / "checkpoints").iterdir()))
    assert "--loss ce (now kl)" in train.refusal("run", loss="kl", **free)
    assert "resuming" in train.notes("run", **free)
    assert results(tmp_path) == unbroken


def test_a_resume_uses_as_many_gpus_as_the_runs_own_rows_need(store, tmp_path):
    asked = TrainSettings(store=store.path, out=tmp_path)
    assert _rows_in_a_step(asked) == 1
    train("run", store=store.path, out=tmp_path, **SMALL_DRAFTER | {"steps": 1, "rows_per_step": 3})
    assert _rows_in_a_step(asked) == 3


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
