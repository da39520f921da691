"""`--from-checkpoint` and the schedules of the learning rate."""

import shutil

import pytest

from dflash_shared import open_store
from dflash_train.schedules import learning_rate
from support.helpers import (
    SMALL_DRAFTER,
    extract,
    read_lines,
    resolved,
    results,
    snapshot,
    token_rows,
    train,
    write_rows,
)

pytestmark = pytest.mark.usefixtures("no_estimate")
RECORDS = {"log_every": 1, "checkpoint_every": 5, "keep_checkpoints": 9, "eval_every": 0}


@pytest.fixture(scope="module")
def flags(store):
    return SMALL_DRAFTER | RECORDS | {"store": store.path, "optimizer": "muon", "noise_start": 0.05}


@pytest.fixture
def parent(flags, tmp_path):
    train("run", out=tmp_path / "parent", steps=10, warmup=0.2, noise_warmup=0.2, **flags)
    return tmp_path / "parent"


def tensors(run, step):
    files = snapshot(run / f"checkpoints/step-{step:07d}")
    return [files["model.safetensors"], files["optimizer.safetensors"]]


def column(run, name):
    return [line[name] for line in read_lines(run / "metrics.jsonl")]


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("wsd", [0.5, 1, 1, 1, 2 / 3, 1 / 3]),
        ("cosine", [0.5, 1, 1, 0.8536, 0.5, 0.1464]),
    ],
)
def test_each_schedule(store, schedule, rates):
    settings = resolved(store, steps=6, lr=1, warmup=1 / 3, lr_schedule=schedule, lr_decay=0.5)
    assert [learning_rate(step, settings) for step in range(1, 7)] == pytest.approx(rates, abs=1e-4)


@pytest.mark.slow
def test_a_wsd_run_that_is_extended_equals_one_that_was_planned_so_bit_for_bit(flags, store, tmp_path):
    wsd = flags | {"lr_schedule": "wsd", "noise_schedule": "constant"}
    short = wsd | {"out": tmp_path / "short", "warmup": 0.2, "noise_warmup": 0.2, "keep_checkpoints": 1}
    train("run", steps=10, **short)
    assert f"--from-checkpoint {tmp_path}/short:8 " in train.refusal("run", steps=20, **short)
    train("run", out=tmp_path / "planned", steps=20, warmup=0.1, noise_warmup=0.1, **wsd)
    train("run", out=tmp_path / "longer", steps=20, from_checkpoint=f"{tmp_path}/short:8", store=store.path, **RECORDS)
    assert tensors(tmp_path / "longer", 20) == tensors(tmp_path / "planned", 20)
    assert results(tmp_path / "longer")[0] == results(tmp_path / "planned")[0][8:]


def test_a_branch_with_no_change_repeats_its_parent_and_resumes_without_it(parent, store, tmp_path):
    train("run", out=tmp_path / "same", from_checkpoint=f"{parent}:5", store=store.path, **RECORDS)
    assert tensors(tmp_path / "same", 10) == tensors(parent, 10)

    longer = {"out": tmp_path / "r", "from_checkpoint": parent, "store": store.path, "steps": 20} | RECORDS
    train("run", **longer)
    whole = results(tmp_path / "r")
    shutil.rmtree(tmp_path / "r/checkpoints")  # as if it had been killed before its first
    train("run", **longer)
    shutil.rmtree(parent)
    for again in (longer, {"config": tmp_path / "r/config.toml"}):
        shutil.rmtree(tmp_path / "r/checkpoints/step-0000020")
        train("run", **again)
        assert results(tmp_path / "r") == whole


@pytest.mark.slow
def test_neither_the_noise_nor_the_warm_up_starts_again(parent, store, tmp_path):
    flags = {"out": tmp_path / "r", "from_checkpoint": f"{parent}:5", "store": store.path, "steps": 50} | RECORDS
    train("run", **flags)
    noise = column(tmp_path / "r", "noise")
    assert noise[0] == column(parent, "noise")[4] and noise == sorted(noise, reverse=True)
    assert noise[-1] == pytest.approx(0.01)
    rates = column(tmp_path / "r", "lr")
    assert rates == sorted(rates, reverse=True)

    train("run", config=tmp_path / "r/config.toml", out=tmp_path / "far", steps=60)
    assert all(
        each == sorted(each, reverse=True) for each in (column(tmp_path / "far", key) for key in ("noise", "lr"))
    )


@pytest.mark.slow
def test_the_rate_falls_over_just_the_new_steps_after_a_decay_or_off_a_constant_phase(parent, flags, store, tmp_path):
    def rates(name, **changes):
        train("run", out=tmp_path / name, store=store.path, lr=0.01, lr_schedule="linear", **RECORDS, **changes)
        return column(tmp_path / name, "lr")

    again = rates("again", from_checkpoint=parent, steps=20)
    assert again == pytest.approx([0.005, 0.01, *(0.01 * left / 8 for left in range(8, 0, -1))])
    train("run", out=tmp_path / "stable", steps=5, lr_schedule="constant", **flags)
    assert rates("decay", from_checkpoint=tmp_path / "stable", steps=9) == pytest.approx([0.01, 0.0075, 0.005, 0.0025])


@pytest.mark.slow
def test_a_mix_is_inherited_as_far_as_the_new_data_has_its_sources(flags, own_answers, tmp_path):
    train("run", out=tmp_path / "mixed", steps=1, mix="data=2", layers="2", **flags)
    notes = train.notes("run", out=tmp_path / "r", from_checkpoint=tmp_path / "mixed", store=own_answers.path, steps=2)
    assert "has no source data" in notes


@pytest.mark.slow
def test_the_flags_that_it_says_to_give_work_and_the_card_lists_each_stage(flags, target, tmp_path):
    store = shutil.copytree(flags["store"], tmp_path / "my store")
    first = flags | {"store": store, "out": tmp_path / "my run", "steps": 4}
    train("run", **first)

    def follow(advice):
        start, length, count = advice.partition("--from-checkpoint ")[2].rsplit(maxsplit=2)
        more = {"store": store, "out": tmp_path / "my run-more", "log_every": 1}
        return train.notes("run", length, count, from_checkpoint=start, **more)

    advice = train.refusal("run", **first | {"steps": 12})
    assert "schedule begins again" in follow(advice)
    assert column(tmp_path / "my run-more", "step")[-1] == 12

    shutil.rmtree(tmp_path / "my run-more")
    extract("run", model=target, data=write_rows(tmp_path / "week2.jsonl", token_rows(30, 4)), store=store, append=True)
    advice = train.notes("run", **first).splitlines()[-1]
    follow(advice)
    lines = read_lines(tmp_path / "my run-more/metrics.jsonl")
    assert lines[0]["step"] == 5 and lines[-1]["epoch"] == 1
    new_tokens = open_store(store).manifest.splits["train"].tokens
    assert lines[-1]["tokens_seen"] == column(tmp_path / "my run", "tokens_seen")[-1] + new_tokens

    train("export", tmp_path / "my run-more", out=tmp_path / "export")
    train("run", init=tmp_path / "export", store=store, out=tmp_path / "tuned", steps=2)
    train("export", tmp_path / "tuned", out=tmp_path / "last", describe_data=True)
    card = (tmp_path / "last/README.md").read_text()
    assert "1. Steps 1 to 4, from random weights" in card and "3. Steps 1 to 2, from the weights of" in card
    assert f"2. Steps 5 to {lines[-1]['step']}, from the checkpoint above" in card and "week2.jsonl" in card
    judged = train.json("eval", tmp_path / "tuned", store=store)
    assert "95% interval {:.2f} to {:.2f}".format(*judged["interval"]) in card
    assert judged["trained_on"] == 0  # the stages before the export are known by their store
    assert f"replaying {judged['documents']} held-out" in card
    assert f"trained on is {open_store(store).index('train')['length'].max()} tokens" in card


@pytest.mark.parametrize(
    ("change", "told"),
    [
        ({}, "give more --steps than that"),
        ({"steps": 20, "optimizer": "adamw"}, "has --optimizer muon, not adamw"),
        ({"steps": 20, "num_draft_layers": 3}, "has --num-draft-layers 2, not 3"),
        ({"steps": 20, "init": "other"}, "leave one of them out"),
        ({"from_checkpoint": "parent:7"}, "choose among 5,10"),
        ({"from_checkpoint": "nowhere"}, "is no run"),
    ],
)
@pytest.mark.slow
def test_what_cannot_continue_is_refused_and_nothing_is_written(parent, store, change, told, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert told in train.refusal("run", **{"out": "r", "from_checkpoint": "parent", "store": store.path} | change)
    assert not (tmp_path / "r").exists()
