import json
import os
import shutil
import subprocess
import sys
import tomllib

import pytest
import torch

from dflash_shared import DFlashError
from dflash_train.data.batches import Batches
from dflash_train.drafter.kinds import DRAFTERS
from dflash_train.runtime.ranks import ALONE
from dflash_train.settings import TrainSettings
from dflash_train.training.muon import Muon, orthogonalised, orthogonalising_flops, share_out
from dflash_train.training.resolve import resolve
from dflash_train.training.step import Trainer
from support.helpers import SMALL_DRAFTER, arguments, extract, make_target, read_lines, resolved, results, train

PROGRAM = [sys.executable, "-c", "from dflash_train.cli import app; app()"]


def test_a_drafter_learns_and_does_better_than_the_control(own_answers, tmp_path):
    lengths = {}
    for name, flags in (("real", {}), ("control", {"control": True})):
        flags |= SMALL_DRAFTER | {"steps": 250, "lr": 1e-2, "loss": "ce", "max_anchors": 96}
        train("run", store=own_answers.path, out=tmp_path / name, **flags)
        result = train.json("eval", tmp_path / name, store=own_answers.path)
        assert result["interval"][0] < result["acceptance_length"] < result["interval"][1]
        assert (result["answers"], result["control"]) == ("greedy", name == "control")
        assert read_lines(tmp_path / name / "metrics.jsonl")[-1]["val_acceptance_length"] == result["acceptance_length"]
        lengths[name] = result["acceptance_length"]
    assert lengths["real"] > lengths["control"] + 0.1 > 1.2
    assert "is a control" in train.refusal("export", tmp_path / "control", out=tmp_path / "drafter")


def test_metrics_describe_the_steps_since_the_line_before(store, tmp_path):
    flags = {"store": store.path, "steps": 6, "rows_per_step": 2, "eval_every": 3} | SMALL_DRAFTER
    train("run", out=tmp_path / "each", log_every=1, **flags)
    train("run", out=tmp_path / "some", log_every=3, **flags)
    each, some = read_lines(tmp_path / "each/metrics.jsonl"), read_lines(tmp_path / "some/metrics.jsonl")
    assert [(line["step"], "val_acceptance_length" in line) for line in some] == [(1, False), (3, True), (6, True)]
    for key in ("loss", "grad_norm", "padding_share"):
        assert some[-1][key] == pytest.approx(sum(line[key] for line in each[3:]) / 3)
    first, rows = each[0], Batches(store, resolved(store, rows_per_step=2))(1)
    tokens = sum(len(document.tokens) for row in rows for document in row.documents)
    assert first["padding_share"] == 1 - tokens / 512
    assert first["tokens_per_second"] * first["seconds"] == pytest.approx(tokens)
    assert first["slots_per_second"] * first["seconds"] == pytest.approx(sum(row.blocks.labelled.sum() for row in rows))
    assert len(first["accuracy_by_slot"]) == 3 and first["lr"] == 6e-4
    assert all(0 <= line["queue_depth"] <= 4 and 0 < line["data_wait_seconds"] < line["seconds"] for line in each)


@pytest.mark.parametrize(("optimizer", "kind"), [("adamw", "dflash"), *(("muon", each) for each in DRAFTERS)])
def test_the_same_command_resumes_to_the_same_bits(store, optimizer, kind, tmp_path, monkeypatch):
    flags = {"store": store.path, "steps": 12, "checkpoint_every": 5, "log_every": 2, "optimizer": optimizer}
    flags = SMALL_DRAFTER | flags | {"device": "cpu", "drafter": kind}
    train("run", out=tmp_path / "whole", **flags)
    taken, step = [], Trainer.step

    def ninth_fails(trainer, number, rows):
        taken.append(number)
        if len(taken) == 9:
            raise DFlashError("power cut")
        return step(trainer, number, rows)

    monkeypatch.setattr(Trainer, "step", ninth_fails)
    train.refusal("run", out=tmp_path / "cut", **flags)
    with (tmp_path / "cut/metrics.jsonl").open("a") as file:
        file.write('{"step": 9, "lo')
    train("run", out=tmp_path / "cut", prefetch=0, **flags)
    assert taken == [*range(1, 10), *range(6, 13)]
    assert results(tmp_path / "cut") == results(tmp_path / "whole")
    assert sorted(os.listdir(tmp_path / "cut/checkpoints")) == ["step-0000010", "step-0000012"]


def test_training_works_offline_with_no_target_and_no_model_cache(data, tmp_path):
    extract("run", model=make_target(tmp_path / "model"), data=data, store=tmp_path / "s")
    shutil.rmtree(tmp_path / "model")
    blocked = tmp_path / "blocked"
    blocked.mkdir()
    for name in ("transformers", "datasets", "huggingface_hub"):
        (blocked / f"{name}.py").write_text("raise ImportError('not on a drafter node')")
    (blocked / "sitecustomize.py").write_text(
        "import os, sys\n"
        "sys.addaudithook(lambda event, _: event in ('socket.connect', 'socket.getaddrinfo') and os._exit(9))"
    )
    hidden = {"HOME": str(blocked), "HF_HOME": str(blocked), "HF_HUB_OFFLINE": "1", "PYTHONPATH": str(blocked)}
    environment = os.environ | hidden
    flags = {"store": tmp_path / "s", "steps": 4, "device": "cpu"} | SMALL_DRAFTER
    subprocess.run(PROGRAM + arguments("run", out=tmp_path / "r", **flags), env=environment, check=True)
    subprocess.run(PROGRAM + arguments("export", tmp_path / "r", out=tmp_path / "d"), env=environment, check=True)
    evaluate = PROGRAM + arguments("eval", tmp_path / "d", store=tmp_path / "s", json=True)
    assert json.loads(subprocess.check_output(evaluate, env=environment))["answers"] == "unknown"


def test_flags_override_the_file_and_the_saved_config_repeats_the_run(store, tmp_path):
    text = f"store = '{store.path}'\nsteps = 99\nlayers = [2, 4]\nbetas = [0.8, 0.9]\nblock_size = 8\nmax_anchors = 8\n"
    (tmp_path / "c.toml").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    train("run", config=tmp_path / "c.toml", out=tmp_path / "a", epochs=2, max_batch_size=8, num_draft_layers=1)
    saved = tomllib.loads((tmp_path / "a/config.toml").read_text())
    expected = {"format_version": 1, "steps": 8, "layers": [2, 4], "noise_layers": [2], "betas": [0.8, 0.9], "gamma": 4}
    assert saved | expected == saved and saved["mask_token_id"] == 260
    train("run", config=tmp_path / "a/config.toml", out=tmp_path / "b")
    assert results(tmp_path / "a") == results(tmp_path / "b")


@pytest.mark.parametrize(
    "change",
    [{"betas": (0.5, 0.5)}, {"optimizer": "muon", "lr": 6e-4}, {"clip": 0.01}, {"weight_decay": 1.0}, {"seed": 1}],
)
def test_optimiser_settings_reach_the_weights(store, change):
    weights = []
    for settings in (resolved(store), resolved(store, **change)):
        trainer, batches = Trainer(store, settings, torch.device("cpu")), Batches(store, settings)
        for step in (1, 2, 3):
            trainer.step(step, batches(step))
        weights.append(trainer.drafter.fc.weight)
    assert not torch.allclose(*weights, rtol=0, atol=1e-6)


@pytest.mark.parametrize("shape", [(48, 96), (97, 33)])
def test_muon_is_torchs_within_its_rounding(shape):
    ours, theirs = (torch.nn.Parameter(torch.ones(shape)) for _ in range(2))
    optimizers = (
        Muon([ours], 0.1, ALONE, torch.float32),
        torch.optim.Muon([theirs], 0.1, 0.1, adjust_lr_fn="match_rms_adamw"),
    )
    optimizers[0].param_groups[0]["lr"] = 0.1
    for seed in range(3):
        ours.grad, theirs.grad = (torch.randn(shape, generator=torch.Generator().manual_seed(seed)) for _ in range(2))
        for optimizer in optimizers:
            optimizer.step()
    assert (ours - theirs).norm() < 0.02 * (theirs - 1).norm()


@pytest.mark.parametrize("decay", [0, 1, 2, 30], ids="singular values fall as n^-{}".format)
def test_rounds_on_the_gram_matrix_equal_plain_ones_and_are_no_less_stable_in_bfloat16(decay):
    def plain(x):
        x = x / x.norm()
        for _ in range(5):
            gram = x @ x.T
            x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
        return x

    torch.manual_seed(decay)
    left, right = (torch.linalg.qr(torch.randn(rows, 192).double())[0] for rows in (192, 650))
    matrix = left * (torch.arange(1.0, 193) ** -decay + 1e-4) @ right.T
    exact = plain(matrix)
    torch.testing.assert_close(orthogonalised(matrix), exact)
    ours, usual = orthogonalised(matrix.bfloat16()).double(), plain(matrix.bfloat16()).double()
    assert (ours - exact).norm() < 1.5 * (usual - exact).norm() + 0.02 * exact.norm()
    assert torch.linalg.matrix_norm(ours, 2) < 1.25


def test_muons_work_for_the_27b_drafter_falls_evenly_on_eight_ranks():
    shapes = [(5120, 25600)] + [(17408, 5120)] * 15 + [(4096, 5120), (1024, 5120)] * 10
    owned = share_out(shapes, 8)
    assert sorted(index for own in owned for index in own) == list(range(len(shapes)))
    work = [sum(orthogonalising_flops(shapes[index]) for index in own) for own in owned]
    assert max(work) < 1.1 * sum(work) / 8


def test_default_sizes_for_a_27b_target_are_the_published_drafters(store, monkeypatch):
    large = {"width": 5120, "intermediate_size": 17408, "rope_theta": 1e7}
    monkeypatch.setattr(store.manifest, "target", store.manifest.target.model_copy(update=large))
    settings = resolve(TrainSettings(store=store.path, out="unused"), store)
    assert (settings.num_draft_layers, settings.block_size, settings.max_anchors) == (5, 16, 512)
    assert (settings.num_heads, settings.num_kv_heads, settings.head_dim) == (32, 8, 128)
    assert (settings.intermediate_size, settings.rope_theta, settings.gamma) == (17408, 1e7, 7)


def test_the_logged_noise_is_zero_whenever_none_is_applied(run, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    train("run", config=run / "config.toml", out="~/off", noise_start=0)
    train(
        "run",
        store=tomllib.loads((run / "config.toml").read_text())["store"],
        out="~/one",
        steps=4,
        layers=2,
        **SMALL_DRAFTER,
    )
    assert read_lines(run / "metrics.jsonl")[-1]["noise"] > 0
    assert {line["noise"] for name in ("off", "one") for line in read_lines(tmp_path / name / "metrics.jsonl")} == {0}


def test_eval_says_when_the_store_is_of_other_weights(store, store_flags, run, tmp_path):
    extract("run", **store_flags | {"model": make_target(tmp_path / "m", seed=1), "store": tmp_path / "s"})
    train("export", run, out=tmp_path / "d")
    for drafter in (run, tmp_path / "d"):
        assert [train.json("eval", drafter, store=s)["same_target"] for s in (store.path, tmp_path / "s")] == [
            True,
            False,
        ]
