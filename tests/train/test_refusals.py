"""Bad input to `dflash-train` gives one sentence, and leaves everything as it was."""

import shutil

import pytest

from dflash_shared.storage.lease import sole_writer
from support.helpers import SMALL_DRAFTER, extract, make_target, resolved, snapshot, train


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"store": "absent"}, "no store at absent"),
        ({"layers": "0,3"}, "--layers needs layer 3"),
        ({"layers": "0,2", "noise_layers": "4"}, "--noise-layers 4"),
        ({"token_budget": 16}, "more than --token-budget 16"),
        ({"steps": 0}, "--steps '0' is not valid"),
        ({"steps": 2, "epochs": 2}, "give one of them"),
        ({"loss": "mse"}, "--loss 'mse' is not valid"),
        ({"lr": "nan"}, "--lr 'nan' is not valid"),
        ({"betas": "0.9"}, "--betas '0.9' is not valid"),
        ({"num_heads": 4, "num_kv_heads": 3}, "--num-kv-heads 3"),
        ({"sliding_layers": 9}, "--sliding-layers"),
        ({"mask_token_id": 264}, "--mask-token-id 264"),
        ({"config": "absent.toml"}, "absent.toml"),
    ],
)
def test_bad_flags(store, flags, words, tmp_path):
    assert words in train.refusal("run", **{"store": store.path, "out": tmp_path / "r"} | flags)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("noise_strat = 0.1", '"noise_strat" is not a setting; did you mean "noise_start"?'),
        ("block-size = 8", 'did you mean "block_size"?'),
        ("[table]\nsteps = 1", '"table" is not a setting'),
        ("steps = 'many'", "steps = 'many' is not valid"),
        ("steps = true", "steps is not a switch"),
        ("steps = ", "not valid TOML"),
        ("format_version = 2", "format version 2"),
    ],
)
def test_bad_configs(store, text, words, tmp_path):
    (tmp_path / "c.toml").write_text(text)
    error = train.refusal("run", store=store.path, out=tmp_path / "r", config=tmp_path / "c.toml")
    assert "c.toml" in error and words in error


def test_an_unfinished_store(store, run, tmp_path):
    shutil.copytree(store.path, tmp_path / "s")
    (tmp_path / "s/commits/complete.json").unlink()
    assert "unfinished" in train.refusal("run", store=tmp_path / "s", out=tmp_path / "r")
    assert "unfinished" in train.refusal("eval", run, store=tmp_path / "s")


def test_stores_that_lack_what_is_asked(store_flags, run, tmp_path):
    extract("run", **store_flags | {"store": tmp_path / "s", "top_k": 0, "val_fraction": 0, "layers": "0,2"})
    flags = {"store": tmp_path / "s", "out": tmp_path / "r"}
    assert "use --loss ce" in train.refusal("run", **flags)
    assert "--final-hidden" in train.refusal("run", teacher="exact", **flags)
    assert "choose another --split" in train.refusal("eval", run, store=tmp_path / "s")
    assert "needs layer 4" in train.refusal("eval", run, store=tmp_path / "s", split="all")

    wider = make_target(tmp_path / "wider", hidden_size=64)
    extract("run", **store_flags | {"store": tmp_path / "test", "model": wider, "val_fraction": 1})
    assert "no training documents" in train.refusal("run", store=tmp_path / "test", out=tmp_path / "r")
    assert "hidden size 32" in train.refusal("eval", run, store=tmp_path / "test")


def test_a_rerun_with_other_settings(store, own_answers, run):
    flags = SMALL_DRAFTER | {"store": store.path, "out": run, "steps": 4}
    before = snapshot(run)
    assert "--steps 4 (now 5)" in train.refusal("run", **flags | {"steps": 5})
    assert "--noise-type gaussian (now uniform)" in train.refusal("run", noise_type="uniform", **flags)
    assert "another store" in train.refusal("run", **flags | {"store": own_answers.path})
    train("run", log_every=1, **flags)  # a setting that does not decide the result may change
    assert snapshot(run) == before


def test_folders_that_hold_something_else(store, run, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    assert "is not a run" in train.refusal("run", store=store.path, out=tmp_path)
    assert "is not an exported drafter" in train.refusal("export", run, out=tmp_path, overwrite=True)
    assert "no run at" in train.refusal("export", tmp_path, out=tmp_path / "d")
    assert "config.json has no 'target_layer_ids'" in train.refusal("eval", tmp_path, store=store.path)
    assert list(snapshot(tmp_path)) == ["config.json"]
    (tmp_path / "config.json").write_text('{\n"hidden_size": 32\n"block_size": 4}')
    assert "config.json is not JSON at line 3" in train.refusal("eval", tmp_path, store=store.path)
    (tmp_path / "config.json").write_text('{"target_layer_ids": [0, 2], "hidden_size": "32"}')
    assert "has hidden_size '32'" in train.refusal("eval", tmp_path, store=store.path)


def test_an_export_is_replaced_only_on_request(store, run, tmp_path):
    train("run", store=store.path, out=tmp_path / "other", steps=1, eval_every=0, **SMALL_DRAFTER)
    for _ in range(2):  # the same export again is no replacement
        train("export", run, out=tmp_path / "d")
    before = snapshot(tmp_path / "d")
    assert "--overwrite" in train.refusal("export", tmp_path / "other", out=tmp_path / "d")
    assert snapshot(tmp_path / "d") == before
    train("export", tmp_path / "other", out=tmp_path / "d", overwrite=True)
    assert snapshot(tmp_path / "d") != before
    (tmp_path / "d/model.safetensors").unlink()  # new weights must not get the other drafter's config and card
    train("export", run, out=tmp_path / "d")
    assert snapshot(tmp_path / "d") == before


def test_a_setting_that_nothing_reads_gets_a_warning(store, capsys):
    resolved(store, weighting="decay", gamma=2, tree_budget=8)
    assert capsys.readouterr().err == "warning: --tree-budget has no effect without --weighting tree\n"


def test_a_damaged_checkpoint(store, run, tmp_path):
    shutil.copytree(run, tmp_path / "r")
    (tmp_path / "r/checkpoints/step-0000004/model.safetensors").write_bytes(b"oops")
    assert "model.safetensors is missing or damaged" in train.refusal("eval", tmp_path / "r", store=store.path)


def test_a_second_writer(store, tmp_path):
    with sole_writer(tmp_path / "r"):
        assert "another process is writing" in train.refusal("run", store=store.path, out=tmp_path / "r")


def test_a_run_that_diverges(store, tmp_path):
    assert "not finite" in train.refusal("run", store=store.path, out=tmp_path / "r", steps=9, lr=1e30, **SMALL_DRAFTER)
