"""Shorter drafts, and the speed-up that is predicted from a costs file."""

import csv
import json

import numpy as np
import pytest
import torch

from dflash_train.evaluation.speed_up import Shape, step_cost
from dflash_train.weights.loading import load_drafter
from support.costs import made_costs, shape, write_costs
from support.helpers import ROOT, SMALL_DRAFTER, load_target, train
from support.live import dflash, load_outside


@pytest.mark.parametrize("tokens", [1, 2])
@pytest.mark.slow
def test_a_short_draft_takes_the_steps_that_it_takes_in_pypi_dflash(learned, own_answers, target, tokens, tmp_path):
    train("export", learned, out=tmp_path)
    outside, model = load_outside(tmp_path), load_target(target)
    steps = 0
    for document in own_answers.documents("val"):
        answer = int(document.loss_mask.sum())
        prompt = document.tokens[None, ~document.loss_mask]
        live = dflash.model.dflash_generate(
            outside, model, prompt, answer + 4, None, block_size=tokens + 1, return_stats=True
        )
        steps += int(np.searchsorted(np.cumsum([0, *live.acceptance_lengths]), answer - 1))
    replayed = train.json("eval", tmp_path, store=own_answers.path, speculative_tokens=tokens)
    assert replayed["steps"] == steps < replayed["tokens"] / 1.1
    assert len(replayed["by_position"]) == replayed["speculative_tokens"] == tokens


@pytest.mark.parametrize("kind", ["dspark", "dflash2", "lilicorr"])
@pytest.mark.slow
def test_costs_replay_every_draft_length_of_every_kind(own_answers, kind, tmp_path):
    flags = {"store": own_answers.path, "limit": 3}
    train("run", store=own_answers.path, out=tmp_path / "r", steps=20, lr=1e-2, drafter=kind, **SMALL_DRAFTER)
    costs = write_costs(tmp_path / "c.json", own_answers.manifest.target, {(shape(9), 1, 1): 1.1})
    predicted = train.json("eval", tmp_path / "r", costs=costs, **flags)["predicted"]
    assert len(predicted) == (4 if kind == "dspark" else 3)
    for row in predicted:
        alone = train.json("eval", tmp_path / "r", speculative_tokens=row["speculative_tokens"], **flags)
        assert row["acceptance_length"] == alone["acceptance_length"]
    assert "lower it" in train.refusal("eval", tmp_path / "r", speculative_tokens=len(predicted) + 1, **flags)


def test_the_prediction_is_the_ratio_of_the_times_and_names_its_assumptions(learned, own_answers, tmp_path):
    target = own_answers.manifest.target
    own = Shape.of(load_drafter(learned).drafter.config, target.vocab_size)
    timed = {(own, 1, 1): 1.0, (own, 3, 1): 1.02, (own, 1, 8): 2.0, (own, 3, 8): 4.0}
    costs = write_costs(tmp_path / "c.json", target, timed, prefill_share=0.2)
    result = train.json("eval", learned, store=own_answers.path, costs=costs)
    row = result["predicted"][-1]
    prefill = result["tokens"] / 4
    assert row["speed_up"] == pytest.approx((prefill + result["tokens"]) / (prefill + 4 * result["steps"]))
    assert row["interval"][0] < row["speed_up"] < row["interval"][1]
    assert result["best"][1]["speculative_tokens"] == 1 < result["best"][0]["speculative_tokens"]
    text = train("eval", learned, store=own_answers.path, costs=costs)
    assert "those that were timed: 1, 3" in text and "number of weights" in text
    assert text.count("slower than no drafter") == 1


def test_a_cost_that_is_linear_in_tokens_and_weights_is_recovered_between_the_timed_ones(store):
    def true(weights, tokens):
        return (1 + 0.1 * tokens) * (1 + weights / 100_000)

    timed = {(shape(weights), tokens, 1): true(weights, tokens) for weights in (5000, 20_000) for tokens in (1, 3, 7)}
    costs = made_costs(store.manifest.target, timed)
    rng = np.random.default_rng(0)
    for weights, tokens in zip(rng.integers(1000, 50_000, 50).tolist(), rng.integers(1, 8, 50).tolist(), strict=True):
        assert step_cost(costs, shape(weights), tokens, 1) == pytest.approx(true(weights, tokens))
    assert true(5000, 15) <= step_cost(costs, shape(5000), 15, 1) < 1.05 * true(5000, 15)


def test_a_shapes_weights_are_those_that_a_draft_multiplies_by(learned, own_answers):
    saved = load_drafter(learned)
    matrices = sum(each.weight.numel() for each in saved.drafter.modules() if isinstance(each, torch.nn.Linear))
    own = Shape.of(saved.drafter.config, saved.draft_vocab_size(own_answers.manifest.target))
    assert own.weights == pytest.approx(matrices + 264 * 32, rel=0.02)


def test_dspark_pays_for_its_markov_head_at_each_token(learned, store):
    config = load_drafter(learned).drafter.config
    dflash, dspark = (Shape.of(config.model_copy(update=each), 264) for each in ({}, {"drafter": "dspark", "rank": 16}))
    costs = made_costs(store.manifest.target, {(dflash, 3, 1): 1.0})
    assert step_cost(costs, dspark, 3, 1) == pytest.approx(1 + 3 * 264 * 16 / (100_000 + dflash.weights), rel=1e-3)


def test_a_costs_file_is_read_as_editors_save_it_or_refused_by_its_cause(learned, own_answers, tmp_path):
    target = own_answers.manifest.target
    file = write_costs(tmp_path / "c.json", target, {(shape(9), 3, 1): 1.5})
    flags = {"store": own_answers.path, "costs": file, "limit": 1}
    clean, values = train.json("eval", learned, **flags), json.loads(file.read_text())
    for encoding in ("utf-8-sig", "utf-16"):
        file.write_text(json.dumps(values, indent=1), encoding=encoding, newline="\r\n")
        assert train.json("eval", learned, **flags) == clean
    faults = [
        ("is not a costs file", []),
        ("format version 2", values | {"format_version": 2}),
        ("is not a costs file", values | {"prefill_share": {1: 1}}),
        ("is not a costs file", values | {"results": [values["results"][0] | {"step_cost": float("nan")}]}),
        ("lacks a drafter's result", values | {"results": []}),
        ("run `bench` for this target", values | {"target_shape": [1, 2, 3]}),
    ]
    for cause, content in faults:
        file.write_text(json.dumps(content))
        assert cause in train.refusal("eval", learned, **flags)
    file.unlink()
    assert "there is no file" in train.refusal("eval", learned, **flags)


@pytest.mark.slow
def test_a_sweep_is_ranked_by_speed_up_and_not_by_acceptance(own_answers, learned, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    target = own_answers.manifest.target
    timed = {(shape(9), tokens, load): 1 + load * tokens / 2 for tokens in (1, 3) for load in (1, 8)}
    write_costs(tmp_path / "costs.json", target, timed)
    base = f'[base]\nstore = "{own_answers.path}"\nsteps = 1\ninit = "{learned}"\n[grid]\nblock_size = [4, 2]\n'
    (tmp_path / "sweep.toml").write_text(base)
    train("sweep", "sweep.toml", out="sweep")

    def ranked(**flags):
        rows = train.json("report", "sweep", **flags)["rows"]
        accepted = [row["value"] for row in rows if row["measure"] == "acceptance length"]
        assert accepted[0] > accepted[1]
        return [row for row in rows if row["concurrency"] == 8]

    assert not ranked()
    assert [row["speculative_tokens"] for row in ranked(costs="costs.json")] == [1, 3]
    assert "put costs under [eval]" in train("report", "sweep", costs="costs.json")

    (tmp_path / "sweep.toml").write_text(base + '[eval]\ncosts = "costs.json"')
    train("sweep", "sweep.toml", out="sweep")
    run = next((tmp_path / "sweep/runs").glob("block-size-4*"))
    alone = train.json("eval", run, store=own_answers.path, costs="costs.json")["best"][1]
    compared = train.json("report", run, learned, costs="costs.json", out="pair")["rows"]
    (tmp_path / "costs.json").unlink()
    (row,) = [row for row in ranked() if row["variant"] == "block_size=4"]
    assert (row["value"], row["speculative_tokens"]) == (pytest.approx(alone["speed_up"]), 1)
    assert pytest.approx(alone["speed_up"]) in [row["value"] for row in compared]
    page = (tmp_path / "sweep/report.html").read_text()
    assert "Predicted speed-up, at the best" in page and "<b>target" not in page
    with (tmp_path / "sweep/report.csv").open() as table:
        assert next(csv.DictReader(table))["measure"] == "predicted speed-up at concurrency 1"


def test_the_shipped_sweep_plans_and_a_draft_too_long_for_a_variant_is_refused(own_answers, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "store").symlink_to(own_answers.path)
    write_costs(tmp_path / "costs.json", own_answers.manifest.target, {(shape(9), 3, 1): 1.5})
    shipped = ROOT / "docs/examples/shapes.toml"
    assert train("sweep", shipped, out="sweep", dry_run=True).count("to do") == 12
    (tmp_path / "longer.toml").write_text(shipped.read_text() + "speculative_tokens = 7\n")
    assert "more than the 3" in train.refusal("sweep", "longer.toml", out="sweep", dry_run=True)
