import os
import shutil
import signal
import subprocess
import time
from types import SimpleNamespace

import pytest
import tomli_w
import torch

from dflash_shared import open_store
from dflash_shared.errors import DFlashError
from dflash_shared.storage.local import sole_writer
from dflash_train.data.batches import Batches
from dflash_train.sweep.file import read_sweep
from dflash_train.sweep.plan import plan
from dflash_train.sweep.runner import device_shares
from dflash_train.training.resolve import resolve
from support.helpers import SMALL_DRAFTER, extract, make_target, snapshot, token_rows, train, write_rows
from support.processes import BIN


def sweep_file(folder, store, base=(), **tables):
    settings = {"store": str(store), "steps": 6} | SMALL_DRAFTER | dict(base)
    (folder / "sweep.toml").write_text(tomli_w.dumps({"base": settings} | tables))
    return folder / "sweep.toml"


def table(folder):
    return [row | {"train_seconds": None} for row in train.json("report", folder)["rows"]]


def is_free(run):
    try:
        with sole_writer(run):
            return True
    except DFlashError:
        return False


def test_a_stopped_and_a_killed_sweep_resume_to_the_same_table_without_the_target(tmp_path):
    model, data = make_target(tmp_path / "model"), write_rows(tmp_path / "d.jsonl", token_rows(30))
    extract("run", model=model, data=data, store=tmp_path / "s", val_fraction=0.2)
    shutil.rmtree(model)
    base = {"steps": 80, "checkpoint_every": 10, "num_draft_layers": 1}
    file = sweep_file(tmp_path, tmp_path / "s", base, grid={"loss": ["ce", "tv"]}, eval={"tree_budget": 4})
    train("sweep", file, out=tmp_path / "clean", jobs=2)
    out = tmp_path / "broken"
    for how, run in ((signal.SIGTERM, "loss-ce*"), (signal.SIGKILL, "loss-tv*")):
        process = subprocess.Popen([BIN / "dflash-train", "sweep", file, "--out", out], stderr=subprocess.DEVNULL)
        while not (begun := list(out.glob(f"runs/{run}/checkpoints/step-*"))):
            assert process.poll() is None
            time.sleep(0.005)
        os.kill(process.pid, how)
        assert process.wait() in (-how, 128 + how)
        while not is_free(begun[0].parent.parent):
            time.sleep(0.05)
        assert "no result" in train("report", out)
    train("sweep", file, out=out)
    assert table(out) == table(tmp_path / "clean")
    assert {row["measure"] for row in table(out) if row["difference"]} >= {"loss"}


def test_a_failed_run_spares_the_rest_and_a_grown_file_runs_only_what_is_new(store, tmp_path):
    extract("convert", store.path, tmp_path / "small", codec="int2")
    variants, out = {"wild": {"lr": 1e30, "clip": 0}, "plain": {}}, tmp_path / "out"
    line = train.refusal(
        "sweep", sweep_file(tmp_path, store.path, variants=variants, baseline="plain"), out=out, jobs=2
    )
    assert "1 of 2 runs failed" in line and "wild, seed 0" in line and "lower --lr" in line
    assert "wild, seed 0: failed: the loss" in train("report", out)
    before = snapshot(out / "runs")

    variants = {
        "renamed": {},
        "twin": {"loss": "kl"},
        "coarse": {"store": str(tmp_path / "small")},
        "later": {"lr": 0.1},
    }
    file = sweep_file(tmp_path, store.path, variants=variants)
    listed = [line.split(maxsplit=1)[1] for line in train("sweep", file, out=out, dry_run=True).splitlines()]
    assert listed == ["done   renamed, seed 0", "to do  coarse, seed 0", "to do  later, seed 0"]
    train("sweep", file, out=out, index=1)
    assert before.items() < snapshot(out / "runs").items() and len(list(out.glob("runs/*"))) == 3
    rows = {row["variant"]: row for row in table(out) if row["measure"] == "loss"}
    assert (rows["twin"]["difference"], rows["twin"]["verdict"]) == (0, "no clear difference")
    assert rows["coarse"]["difference"] != 0 and rows["later"]["verdict"] == "no result"
    (run,) = out.glob("runs/coarse*")
    assert rows["coarse"]["value"] == pytest.approx(train.json("eval", run, store=store.path)["loss"])
    assert "give 0 to 2" in train.refusal("sweep", file, out=out, index=3)


@pytest.mark.parametrize(
    ("tables", "words"),
    [
        ({"variants": {"a": {}, "b": {"layers": [1]}}}, ['variant "b"', "needs layer 1"]),
        ({"grid": {"los": ["ce"]}}, ['"los" is not a setting', 'did you mean "loss"']),
        ({"grid": {"loss": ["ce", "mse"]}}, ['variant "loss=mse"', "not valid"]),
        ({"grid": {"loss": "ce"}}, ["not a list"]),
        ({"grid": {"seed": [1, 2]}}, ["seeds = [0, 1, 2]"]),
        ({"grid": {"lr": [1]}, "variants": {"a": {"lr": 2}}}, ["both [grid]"]),
        ({"grid": {name: list(range(1, 30)) for name in ("lr", "gamma", "clip")}}, ["more than 10,000 runs"]),
        ({"variants": {"a": {"seeds": [1]}}}, ["above the first"]),
        ({"grid": {"device": ["gpu"]}}, ["no device"]),
        ({"steps": 4}, ["move it under [base]"]),
        ({"variant": {"a": {}}}, ['did you mean "variants"']),
        ({"seeds": []}, ["seeds", "at least 1"]),
        ({"baseline": "none"}, ["choose among base"]),
        ({"eval": {"split": "test"}}, ["[eval]", "split"]),
        ({"eval": {"store": "nowhere"}}, ["no store at nowhere"]),
        ({"eval": {"checkpoint": 3}}, ["use last"]),
    ],
)
def test_a_fault_in_any_variant_is_named_before_anything_starts(store, tables, words, tmp_path):
    line = train.refusal("sweep", sweep_file(tmp_path, store.path, **tables), out=tmp_path / "out")
    assert all(each in line for each in ["sweep.toml", *words]) and not (tmp_path / "out").exists()


def test_variants_must_be_judged_on_the_same_documents_and_the_folder_be_the_sweeps(store, own_answers, run, tmp_path):
    file = sweep_file(tmp_path, store.path, grid={"store": [str(store.path), str(own_answers.path)]})
    assert "under [eval]" in train.refusal("sweep", file, out=tmp_path / "out")
    assert "is not a sweep" in train.refusal("sweep", sweep_file(tmp_path, store.path), out=run)


def test_variants_of_one_seed_see_the_same_batches_and_anchors(store, tmp_path):
    changes = {"loss": "ce", "noise_start": 0.5, "layers": [2], "block_size": 6, "optimizer": "muon", "train_vocab": 64}
    file = read_sweep(str(sweep_file(tmp_path, store.path, variants={"a": {}, "b": changes | {"epochs": 9}})))
    (one,), (other,) = (Batches(store, resolve(each.settings, open_store(store.path)))(5) for each in file.variants)
    assert [each.index for each in one.documents] == [each.index for each in other.documents]
    assert torch.equal(one.blocks.anchors, other.blocks.anchors)


@pytest.mark.parametrize(
    ("runs", "workers", "at_once", "expected"),
    [(9, None, None, "4 5 6 7"), (2, None, None, "4,5 6,7"), (9, 2, None, "4,5 6,7"), (9, None, 6, "4 5 6 7 4 5")],
)
def test_runs_are_spread_over_the_gpus(runs, workers, at_once, expected):
    jobs = [SimpleNamespace(train=SimpleNamespace(workers=workers, fsdp=False))] * runs
    assert [each["CUDA_VISIBLE_DEVICES"] for each in device_shares(jobs, at_once, list("4567"), 8)] == expected.split()


def test_the_base_may_start_from_a_runs_config(run, tmp_path):
    shutil.copy(run / "config.toml", tmp_path / "earlier.toml")
    (tmp_path / "sweep.toml").write_text('[base]\nconfig = "earlier.toml"\nepochs = 2\n[grid]\nloss = ["ce"]')
    settings = read_sweep(str(tmp_path / "sweep.toml")).variants[0].settings
    assert (settings.block_size, settings.steps, settings.epochs, settings.loss) == (4, None, 2, "ce")


def planned(file, before=None):
    return plan(read_sweep(str(file)), "out", before)


def test_any_setting_that_varies_and_other_starting_weights_make_another_run(store, run, tmp_path):
    grid = {"precision": ["float32", "bfloat16"], "prefetch": [0, 2]}
    assert len(planned(sweep_file(tmp_path, store.path, grid=grid))[1]) == 4
    train("run", store=store.path, out=tmp_path / "other", steps=1, **SMALL_DRAFTER)
    file, names = sweep_file(tmp_path, store.path, {"init": str(tmp_path / "d")}), []
    for start in (run, tmp_path / "other", run):
        train("export", start, out=tmp_path / "d", overwrite=True)
        names.append(planned(file)[1][0].run.name)
    assert names[0] == names[2] != names[1]


def test_a_sweep_keeps_its_documents_when_the_store_grows(target, tmp_path):
    rows, flags = token_rows(40), {"model": target, "store": tmp_path / "s", "val_fraction": 0.3}
    extract("run", data=write_rows(tmp_path / "a.jsonl", rows[:20]), **flags)
    file = sweep_file(tmp_path, tmp_path / "s", grid={"prefetch": [0, 2]})
    train("sweep", file, out=tmp_path / "out", index=0)
    extract("run", data=write_rows(tmp_path / "b.jsonl", rows[20:]), append=True, **flags)
    train("sweep", file, out=tmp_path / "out")
    assert len(list(tmp_path.glob("out/runs/*"))) == 2
    assert [row["difference"] for row in table(tmp_path / "out") if row["measure"] == "loss"] == [None, 0]


def test_a_saved_config_leaves_another_kind_its_defaults(store, run, tmp_path):
    (tmp_path / "sweep.toml").write_text(f'[base]\nconfig = "{run}/config.toml"\ndrafter = "dspark"')
    settings = resolve(read_sweep(str(tmp_path / "sweep.toml")).variants[0].settings, store)
    assert settings.sample_from_anchor and settings.rank
