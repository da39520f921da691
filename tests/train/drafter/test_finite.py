"""Every command that loads a drafter refuses one that is not finite."""

import shutil

import pytest
import tomli_w
import torch
from safetensors.torch import load_file, save_file

from dflash_shared.drafter_files import RUN_VERSION
from dflash_shared.storage.sealed import sealed
from dflash_train.drafter.finite import is_finite
from dflash_train.run import checkpoints
from support.helpers import train


def spoil(file, changes):
    weights = load_file(file)
    for name, value in changes.items():
        weights[name].view(-1)[3:] = value
    save_file(weights, file)


@pytest.fixture(scope="module")
def exported(run, tmp_path_factory):
    out = tmp_path_factory.mktemp("export")
    train("export", run, out=out)
    return out


OVERFLOWING = {"layers.0.input_layernorm.weight": 1e30, "layers.0.self_attn.v_proj.weight": 1e30}
FAULTS = [
    ({"fc.weight": torch.nan}, "not finite in fc.weight"),
    ({"norm.weight": -torch.inf}, "not finite in norm.weight"),
    (OVERFLOWING, "not finite in its outputs"),
]


@pytest.mark.parametrize(("changes", "expected"), FAULTS)
@pytest.mark.parametrize("is_run", [True, False])
def test_each_command_refuses_it_and_writes_nothing(changes, expected, is_run, run, exported, store, tmp_path):
    drafter = shutil.copytree(run if is_run else exported, tmp_path / "drafter")
    for file in drafter.rglob("model.safetensors"):
        spoil(file, changes)
        if is_run:  # so that no checksum tells
            checksums = {each.name: checkpoints._checksum(each) for each in file.parent.glob("*.safetensors")}
            file.with_name(checkpoints.RECORD).write_text(sealed({"format_version": RUN_VERSION, "files": checksums}))
    out = tmp_path / "out"
    (tmp_path / "sweep.toml").write_text(tomli_w.dumps({"base": {"store": str(store.path), "init": str(drafter)}}))

    errors = [
        train.refusal("eval", drafter, store=store.path, tree_budget=8, json=True),
        train.refusal("run", init=drafter, store=store.path, out=out),
        train.refusal("sweep", tmp_path / "sweep.toml", out=out),
    ]
    if is_run:
        errors.append(train.refusal("export", drafter, out=out))
    assert all(expected in error and str(drafter) in error for error in errors), errors
    assert not list(out.rglob("*.*"))


def test_eval_refuses_an_overflow_that_loading_did_not_meet(exported, store, tmp_path, monkeypatch):
    monkeypatch.setattr("dflash_train.weights.loading._trial_output", lambda drafter: torch.zeros(1))
    drafter = shutil.copytree(exported, tmp_path / "drafter")
    spoil(drafter / "model.safetensors", OVERFLOWING)
    assert "the drafter's outputs are not finite; use an earlier" in train.refusal("eval", drafter, store=store.path)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_one_value_anywhere_is_found(dtype, value):
    for place in range(67):
        tensor = torch.full([67], 3e38, dtype=dtype)
        assert is_finite(tensor)
        tensor[place] = value
        assert not is_finite(tensor)
