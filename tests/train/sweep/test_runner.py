"""Whole sweeps, with a process for each run."""

import os
import re
import shutil
import signal
import time
from types import SimpleNamespace

import pytest

from dflash_shared.errors import DFlashError
from dflash_shared.storage.lease import sole_writer
from dflash_train.sweep.runner import device_shares
from support.helpers import arguments, extract, make_target, snapshot, token_rows, train, write_rows
from support.processes import training_command, wait_until

pytestmark = pytest.mark.slow


def sweep(file, **flags):
    return train.notes("sweep", file, **flags)


def table(folder):
    """Return the report's rows, less what depends on the clock."""
    return [row | {"train_seconds": None} for row in train.json("report", folder)["rows"]]


def loss_rows(folder):
    return {row["variant"]: row for row in table(folder) if row["measure"] == "loss"}


def is_locked(run):
    try:
        with sole_writer(run):
            return False
    except DFlashError:
        return True


def signal_during_run(file, out, run_pattern, number):
    """Start the sweep, and signal it once that run has a checkpoint. Return its exit status when the run has ended."""
    with training_command(arguments("sweep", file, out=out)) as process:
        wait_until(lambda: any(out.glob(f"runs/{run_pattern}/checkpoints/step-*")), process)
        os.kill(process.pid, number)
        status = process.wait()
    (run,) = out.glob(f"runs/{run_pattern}")
    while is_locked(run):
        time.sleep(0.01)
    return status


def test_a_stopped_and_a_killed_sweep_resume_to_the_same_table_without_the_target(sweep_file, tmp_path):
    model = make_target(tmp_path / "model")
    data = write_rows(tmp_path / "d.jsonl", token_rows(30))
    extract("run", model=model, data=data, store=tmp_path / "s", val_fraction=0.2)
    shutil.rmtree(model)
    base = {"steps": 40, "checkpoint_every": 5, "num_draft_layers": 1}
    file = sweep_file(tmp_path / "s", base, grid={"loss": ["ce", "tv"]}, eval={"tree_budget": 4})
    sweep(file, out=tmp_path / "clean", jobs=2)

    out = tmp_path / "broken"
    assert signal_during_run(file, out, "loss-ce*", signal.SIGTERM) == 128 + signal.SIGTERM
    assert not list(out.glob("runs/loss-tv*")), "a stopped sweep starts no further run"
    assert not list(out.glob("failures/*"))
    assert "no result" in train("report", out)

    assert signal_during_run(file, out, "loss-tv*", signal.SIGKILL) == -signal.SIGKILL
    assert not list(out.glob("runs/loss-tv*/checkpoints/step-0000040")), "the run outlived its sweep"
    assert "no result" in train("report", out)

    sweep(file, out=out)
    assert table(out) == table(tmp_path / "clean")
    assert loss_rows(out)["loss=tv"]["difference"] not in (None, 0)


def test_a_failed_run_spares_the_rest_and_a_grown_file_runs_only_what_is_new(store, sweep_file, tmp_path):
    out = tmp_path / "out"
    file = sweep_file(store.path, variants={"wild": {"lr": 1e30, "clip": 0}, "plain": {}}, baseline="plain")
    line = train.refusal("sweep", file, out=out, jobs=2)
    assert "1 of 2 runs failed; the first is wild, seed 0: the loss" in line
    assert "lower --lr" in line
    assert "wild, seed 0: failed: the loss" in train("report", out)
    before = snapshot(out / "runs")

    extract("convert", store.path, tmp_path / "small", codec="int2")
    variants = {
        "renamed": {},
        "twin": {"loss": "kl"},
        "coarse": {"store": str(tmp_path / "small")},
        "later": {"lr": 0.1},
    }
    file = sweep_file(store.path, variants=variants)
    assert train("sweep", file, out=out, dry_run=True).splitlines() == [
        "   0  done   renamed, seed 0",
        "   1  to do  coarse, seed 0",
        "   2  to do  later, seed 0",
    ]
    sweep(file, out=out, index=1)
    assert before.items() < snapshot(out / "runs").items()
    assert len(list(out.glob("runs/*"))) == 3

    rows = loss_rows(out)
    assert (rows["twin"]["difference"], rows["twin"]["verdict"]) == (0, "no clear difference")
    assert rows["coarse"]["difference"] not in (None, 0)
    assert rows["later"]["verdict"] == "no result"
    (run,) = out.glob("runs/coarse*")
    assert rows["coarse"]["value"] == pytest.approx(train.json("eval", run, store=store.path)["loss"])
    assert "give 0 to 2" in train.refusal("sweep", file, out=out, index=3)


def test_a_sweep_keeps_its_documents_when_the_store_grows(target, sweep_file, tmp_path):
    rows = token_rows(40)
    flags = {"model": target, "store": tmp_path / "s", "val_fraction": 0.3}
    extract("run", data=write_rows(tmp_path / "a.jsonl", rows[:20]), **flags)
    file = sweep_file(tmp_path / "s", grid={"prefetch": [0, 2]})
    notes = train.notes("sweep", file, out=tmp_path / "out", index=0)
    assert "[prefetch=0, seed 0] train: 6/6" in notes

    extract("run", data=write_rows(tmp_path / "b.jsonl", rows[20:]), append=True, **flags)
    assert "has grown" in sweep(file, out=tmp_path / "out")
    assert len(list(tmp_path.glob("out/runs/*"))) == 2
    assert [row["difference"] for row in loss_rows(tmp_path / "out").values()] == [None, 0]


def test_a_sweep_shows_its_finished_runs_and_the_time_left(store, sweep_file, tmp_path, monkeypatch):
    monkeypatch.setattr("dflash_shared.terminal._LOG_INTERVAL", 0)
    notes = sweep(sweep_file(store.path, variants={"short": {"steps": 2}, "long": {}}), out=tmp_path / "out")
    assert re.search(r"^sweep: 1/2 .* runs/s  0:\d\d:\d\d left  0 running, 1 waiting$", notes, re.MULTILINE)
    assert re.search(r"^sweep: 2/2 .* 0:00:00 left", notes, re.MULTILINE)


def test_a_sweep_continues_a_checkpoint(run, store, sweep_file, tmp_path):
    notes = sweep(sweep_file(store.path, {"from_checkpoint": str(run), "steps": 7}), out=tmp_path / "out")
    assert "[base, seed 0] continuing from step 4" in notes and "[base, seed 0] train: 7/7" in notes


def test_a_run_of_a_sweep_can_start_ranks_of_its_own(store, sweep_file, tmp_path):
    file = sweep_file(store.path, {"device": "cpu", "steps": 2, "rows_per_step": 3, "workers": 2})
    assert "[base, seed 0] warning: some of the 2 workers will idle in each step" in sweep(file, out=tmp_path / "out")
    assert loss_rows(tmp_path / "out")["base"]["value"] > 0


def test_a_folder_that_holds_something_else_is_refused(store, run, sweep_file):
    assert "is not a sweep" in train.refusal("sweep", sweep_file(store.path), out=run)


def jobs_that_ask_for(runs, workers=None, fsdp=False):
    return [SimpleNamespace(train=SimpleNamespace(workers=workers, fsdp=fsdp))] * runs


@pytest.mark.parametrize(
    ("jobs", "at_once", "gpus", "threads"),
    [
        (jobs_that_ask_for(9), None, "4 5 6 7", 2),
        (jobs_that_ask_for(2), None, "4,5 6,7", 4),
        (jobs_that_ask_for(9, workers=2), None, "4,5 6,7", 4),
        (jobs_that_ask_for(9, fsdp=True), None, "4,5,6,7", 8),
        (jobs_that_ask_for(9), 6, "4 5 6 7 4 5", 1),
    ],
)
def test_runs_are_spread_over_the_gpus_and_threads(jobs, at_once, gpus, threads):
    expected = [{"CUDA_VISIBLE_DEVICES": share, "OMP_NUM_THREADS": str(threads)} for share in gpus.split()]
    assert device_shares(jobs, at_once, ["4", "5", "6", "7"], 8) == expected


def test_a_diverged_variant_is_marked_failed_and_not_tried_again(store, sweep_file, tmp_path):
    out = tmp_path / "out"
    variants = {"plain": {}, "wild": {"lr": 1e30}, "other": {"loss": "ce"}}
    file = sweep_file(store.path, {"steps": 1, "eval_every": 0}, variants=variants)
    assert "1 of 3 runs failed; the first is wild, seed 0" in train.refusal("sweep", file, out=out)

    before = snapshot(out)
    notes = sweep(file, out=out)
    assert "0 of 3 runs to do" in notes and "wild, seed 0 failed, and is not tried again" in notes
    assert snapshot(out) == before
    assert "failed  wild, seed 0" in train("sweep", file, out=out, dry_run=True)
    rows = loss_rows(out)
    assert (rows["wild"]["value"], rows["wild"]["verdict"]) == (None, "failed")
    assert "not finite" in rows["wild"]["failures"]
    assert rows["other"]["difference"] and not rows["other"]["failures"]

    for damaged, digit in ((next(out.glob("scores/*/other*")), '"steps": '), (out / "sweep.json", '"seed": ')):
        whole = damaged.read_text()
        damaged.write_text(re.sub(rf"(?<={digit})\d+", lambda found: str(int(found[0]) + 1), whole, count=1))
        assert f"{damaged} is damaged" in train.refusal("report", out)
        assert f"{damaged} is damaged" in train.refusal("sweep", file, out=out)
        damaged.write_text(whole)
