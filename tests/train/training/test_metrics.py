"""The lines of `metrics.jsonl`, against the rows that the steps took."""

import pytest
import torch

from dflash_train.data.batches import Batches
from dflash_train.training.estimate import estimate
from support.helpers import SMALL_DRAFTER, read_lines, resolved, train


def test_a_line_describes_the_steps_since_the_line_before(store, tmp_path):
    flags = SMALL_DRAFTER | {"store": store.path, "steps": 6, "rows_per_step": 2, "prefetch": 2}
    train("run", out=tmp_path / "dense", log_every=1, eval_every=0, **flags)
    train("run", out=tmp_path / "sparse", log_every=3, eval_every=3, eval_documents=2, **flags)
    dense = read_lines(tmp_path / "dense/metrics.jsonl")
    sparse = read_lines(tmp_path / "sparse/metrics.jsonl")
    assert [line["step"] for line in dense] == [1, 2, 3, 4, 5, 6]
    assert [(line["step"], "val_acceptance_length" in line) for line in sparse] == [(1, False), (3, True), (6, True)]
    for key in ("loss", "grad_norm", "padding_share"):
        assert sparse[-1][key] == pytest.approx(sum(line[key] for line in dense[3:]) / 3)

    tokens = 0
    slots = 0
    for row in Batches(store, resolved(store, rows_per_step=2))(1):
        tokens += sum(len(document.tokens) for document in row.documents)
        slots += int(row.blocks.labelled.sum())
    first = dense[0]
    assert first["padding_share"] == 1 - tokens / 512
    assert first["tokens_per_second"] * first["seconds"] == pytest.approx(tokens)
    assert first["slots_per_second"] * first["seconds"] == pytest.approx(slots)
    assert len(first["accuracy_by_slot"]) == 3
    assert first["lr"] == 6e-4

    depths = {line["queue_depth"] for line in dense}
    assert depths <= {0, 1, 2} and depths != {0}
    assert all(0 < line["data_wait_seconds"] < line["seconds"] for line in dense)


@pytest.mark.slow
def test_the_logged_noise_is_zero_whenever_none_is_applied(store, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    run = tmp_path / "noisy"
    train("run", store=store.path, out=run, steps=12, eval_every=0, **SMALL_DRAFTER)
    train("run", config=run / "config.toml", out="~/off", noise_start=0, eval_every=0)
    train("run", store=store.path, out="~/one-layer", steps=12, layers=2, eval_every=0, **SMALL_DRAFTER)
    assert read_lines(run / "metrics.jsonl")[-1]["noise"] > 0
    for name in ("off", "one-layer"):
        assert {line["noise"] for line in read_lines(tmp_path / name / "metrics.jsonl")} == {0}


@pytest.mark.slow
def test_mfu_is_the_needed_flops_over_the_time_and_the_peak_rate(store, tmp_path, monkeypatch):
    monkeypatch.setattr("dflash_train.training.metrics.peak_flops", lambda device, dtype: 1e9)
    train("run", store=store.path, out=tmp_path, steps=3, device="cpu", eval_every=0, **SMALL_DRAFTER)
    line = read_lines(tmp_path / "metrics.jsonl")[-1]

    settings = resolved(store)
    blocks = sum(len(Batches(store, settings).sequence(step, 0).blocks.anchors) for step in (2, 3))
    flops = blocks * estimate(store, settings, torch.device("cpu"), 1)["flops_per_block"]
    assert flops > 0
    assert line["mfu"] == pytest.approx(flops / line["seconds"] / 1e9)
