"""From a sweep's TOML file to each variant's settings."""

import shutil

import torch

from dflash_train.data.batches import Batches
from dflash_train.run.resolve import resolve
from dflash_train.sweep.plan import read_sweep


def test_each_named_variant_meets_each_point_of_the_grid(sweep_file):
    tables = {"variants": {"a": {}, "b": {"loss": "ce"}}, "grid": {"lr": [1, 2]}, "seeds": [3, 1, 3]}
    file = read_sweep(str(sweep_file("store", **tables)))
    assert [variant.name for variant in file.variants] == ["a lr=1", "a lr=2", "b lr=1", "b lr=2"]
    assert file.variants[3].changes == {"loss": "ce", "lr": 2}
    assert (file.seeds, file.baseline) == ([3, 1], "a lr=1")


def test_variants_of_one_seed_see_the_same_batches_and_anchors(store, sweep_file):
    changes = {"loss": "ce", "noise_start": 0.5, "layers": [2], "block_size": 6, "optimizer": "muon", "train_vocab": 64}
    file = read_sweep(str(sweep_file(store.path, variants={"a": {}, "b": changes | {"epochs": 9}})))

    def row_of_step_5(variant):
        (row,) = Batches(store, resolve(variant.settings, store))(5)
        return row

    one, other = map(row_of_step_5, file.variants)
    assert [document.index for document in one.documents] == [document.index for document in other.documents]
    assert torch.equal(one.blocks.anchors, other.blocks.anchors)


def test_the_base_may_start_from_a_runs_config(run, tmp_path):
    shutil.copy(run / "config.toml", tmp_path / "earlier.toml")
    (tmp_path / "sweep.toml").write_text('[base]\nconfig = "earlier.toml"\nepochs = 2\n[grid]\nloss = ["ce"]')
    settings = read_sweep(str(tmp_path / "sweep.toml")).variants[0].settings
    assert (settings.block_size, settings.steps, settings.epochs, settings.loss) == (4, None, 2, "ce")


def test_a_saved_config_leaves_another_kind_its_defaults(store, run, tmp_path):
    (tmp_path / "sweep.toml").write_text(f'[base]\nconfig = "{run}/config.toml"\ndrafter = "dspark"')
    settings = resolve(read_sweep(str(tmp_path / "sweep.toml")).variants[0].settings, store)
    assert settings.sample_from_anchor and settings.rank
