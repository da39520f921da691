"""The functions for notebooks do what the commands do."""

import os
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch

from dflash_shared import DFlashError
from dflash_train import api
from dflash_train.run import checkpoints
from dflash_train.run.folder import run_at
from support.faults import interrupt_parent, train_on_rank_with_fault
from support.helpers import SMALL_DRAFTER, results, snapshot, train
from support.stalling import hang

pytestmark = pytest.mark.slow


def before_third_step(fault):
    return mock.patch("dflash_train.training.train._train_on_rank", partial(train_on_rank_with_fault, 3, fault))


def test_each_function_equals_its_command(run, store, tmp_path):
    out = api.train(store=store.path, out=tmp_path / "r", steps=4, **SMALL_DRAFTER)
    assert results(out) == results(run)
    assert api.evaluate(out, store=store.path, tree_budget=[4]) == train.json(
        "eval", run, store=store.path, tree_budget=4
    )
    train("export", run, out=tmp_path / "by_command")
    exported = api.export(out, out=tmp_path / "e", checkpoint=4)
    assert snapshot(exported)["model.safetensors"] == snapshot(tmp_path / "by_command")["model.safetensors"]
    assert torch.equal(api.load_drafter(out, 4).norm.weight.bfloat16().float(), api.load_drafter(exported).norm.weight)
    assert api.train(config=out / "config.toml", out=tmp_path / "next", from_checkpoint=out, steps=5).is_dir()


def test_a_stall_raises_in_the_caller_after_its_restarts_and_the_same_call_resumes(store, tmp_path, monkeypatch):
    monkeypatch.setattr("dflash_shared.elastic.MAX_RESTARTS", 1)
    settings = SMALL_DRAFTER | {"store": store.path, "out": tmp_path, "steps": 4, "checkpoint_every": 1}
    with before_third_step(hang), pytest.raises(DFlashError, match=r"^worker 0 .* made no progress"):
        api.train(stall_seconds=3, **settings)
    assert checkpoints.steps_of(tmp_path)[-1] == 2
    api.train(**settings)
    assert checkpoints.steps_of(tmp_path)[-1] == 4


def test_an_interrupt_saves_the_step(store, tmp_path):
    interrupt = before_third_step(partial(interrupt_parent, os.getpid()))
    with interrupt, pytest.raises(KeyboardInterrupt, match="step 3 saved"):
        api.train(store=store.path, out=tmp_path, steps=9, **SMALL_DRAFTER)
    assert checkpoints.steps_of(tmp_path) == [3]


def test_numpy_values_are_settings_and_the_random_state_stays(store, tmp_path):
    before = torch.get_rng_state()
    values = {"steps": np.int64(2), "layers": np.array([0, 2]), "noise_layers": np.int64(0), "lr": np.float32(0.5)}
    api.train(store=store.path, out=tmp_path / "r", muon_ns_steps=np.int64(3), **values, **SMALL_DRAFTER)
    api.evaluate(tmp_path / "r", store=store.path, tree_budget=np.int64(4))
    api.load_drafter(api.export(tmp_path / "r", out=tmp_path / "e"))
    saved = run_at(tmp_path / "r").settings
    assert [saved[name] for name in values] == [2, [0, 2], [0], 0.5]
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("settings", "told"),
    [
        ({"stepps": 1}, '^"stepps" is not .* "steps"'),
        ({"lr": -1}, "^--lr"),
        ({"mix": 2}, "^--mix"),
        ({"steps": True}, "^steps is not a switch"),
        ({"steps": np.True_}, "^steps is not a switch"),
    ],
)
def test_a_bad_setting_is_named(settings, told):
    with pytest.raises(DFlashError, match=told):
        api.train(store="unused", out="unused", **settings)


def test_documents_have_a_length_an_index_and_a_source(store):
    listed = [each.tokens.tolist() for each in store.documents()]
    assert len(store) == len(store.documents()) == len(listed) == 40
    assert [each.tokens.tolist() for each in store] == listed
    assert store[-1].tokens.tolist() == store.documents("val")[-1].tokens.tolist() == listed[-1]
    assert [each.source for each in store[2:4]] == ["data", "data"]
    some = store[:10]
    assert [[each.tokens.tolist() for each in some] for _ in range(2)] == [listed[:10]] * 2
    with pytest.raises(IndexError):
        store[40]
