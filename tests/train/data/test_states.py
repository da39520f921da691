"""The noise that a drafter is fed, against the schedule."""

import math
from dataclasses import replace

import pytest
import torch
from torch._subclasses import FakeTensor

from dflash_shared import open_store
from dflash_train.data.batches import Batches
from dflash_train.data.states import StateDecoder
from dflash_train.drafter.model import Drafter
from support.helpers import SMALL_DRAFTER, document, extract, read_lines, resolved, snapshot, train

LONG = document([1] * 2000, layers=3)


def decoder(store, settings):
    return StateDecoder(store, settings.layers, torch.device("cpu"), control=settings.control)


def added(store, step, source=LONG, **changes):
    settings = resolved(store, **{"steps": 101, "noise_warmup": 0.2, "noise_start": 0.5, "noise_end": 0.1} | changes)
    return decoder(store, settings).noised([source], step, settings, len(source.tokens)) - source.hidden


@pytest.mark.parametrize(
    ("schedule", "step", "level"),
    [
        *[(name, step, x) for name in ("cosine", "linear", "constant") for step, x in ((1, 0), (11, 0.25), (21, 0.5))],
        ("cosine", 41, 0.1 + 0.4 * (1 + math.sqrt(0.5)) / 2),
        ("linear", 41, 0.4),
        ("cosine", 101, 0.1),
        ("linear", 101, 0.1),
        ("constant", 101, 0.5),
    ],
)
def test_applied_noise_has_the_scheduled_level(store, schedule, step, level):
    gaussian = added(store, step, noise_schedule=schedule)[:, :2]
    assert gaussian.std().item() == pytest.approx(level, rel=0.01)
    assert (gaussian.abs() > 2 * level).float().mean().item() == pytest.approx(0.0455 if level else 0, abs=0.003)
    uniform = added(store, step, noise_schedule=schedule, noise_type="uniform")[:, :2]
    assert uniform.std().item() == pytest.approx(level / math.sqrt(3), rel=0.01)
    assert (uniform.min().item(), uniform.max().item()) == pytest.approx((-level, level), rel=0.001)


def test_relative_noise_is_in_units_of_each_channels_spread(store):
    noise = added(store, 21, noise_scale="relative", noise_layers=[2, 4])
    torch.testing.assert_close(
        noise[:, 1:].std(0), 0.5 * store.parts[0].tensor("statistics/std")[1:], rtol=0.08, atol=0
    )


def test_only_listed_layers_get_noise_and_by_default_not_the_deepest(store):
    assert added(store, 21).any(dim=(0, 2)).tolist() == [True, True, False]
    assert added(store, 21, noise_layers=[4]).any(dim=(0, 2)).tolist() == [False, False, True]


def test_noise_is_a_function_of_seed_step_document_and_layer(store):
    noise = added(store, 30, noise_schedule="constant")
    assert torch.equal(noise[:, 1], added(store, 30, noise_schedule="constant", noise_layers=[2])[:, 1])
    others = [
        noise[:, 0],
        added(store, 31, noise_schedule="constant")[:, 1],
        added(store, 30, noise_schedule="constant", seed=1)[:, 1],
        added(store, 30, replace(LONG, index=1), noise_schedule="constant")[:, 1],
    ]
    assert all(torch.cosine_similarity(noise[:, 1].flatten(), each.flatten(), 0).abs() < 0.02 for each in others)


@pytest.mark.parametrize("codec", ["int8", "int4", "joint"])
def test_a_sequence_decodes_to_its_documents_states_and_autocast_rounds_less_than_the_codec(
    store, joint_store, codec, tmp_path
):
    if codec == "joint":  # only its validation states are exact, so those are encoded here
        coded = joint_store
        joint = coded.parts[0].codec("train", coded.layers)
        exact_documents = [coded.read("val", 0, coded.layers)] * 2
        documents = [replace(each, codec=joint, encoded=joint.encode(each.hidden)) for each in exact_documents]
        settings = resolved(coded, noise_start=0)
    else:
        extract("convert", store.path, tmp_path / "s", codec=codec)
        coded = open_store(tmp_path / "s")
        settings = resolved(coded, noise_start=0)
        documents, exact_documents = (Batches(each, settings).sequence(1, 0).documents for each in (coded, store))
    singly, exact = (torch.cat([each.hidden for each in own]) for own in (documents, exact_documents))
    at_once = decoder(coded, settings).noised(documents, 1, settings, 300)
    assert at_once.shape == (300, len(coded.layers), 32) and at_once.isfinite().all()
    torch.testing.assert_close(at_once[: len(singly)], singly)
    with torch.autocast("cpu", torch.bfloat16):
        rounded = decoder(coded, settings).noised(documents, 1, settings, len(singly))
    assert rounded.dtype == torch.float32
    assert 0 < (rounded - singly).norm() < (1 if codec == "int8" else 0.1) * (singly - exact).norm()


def test_runs_that_differ_in_noise_see_the_same_batches(store):
    (quiet,), (loud,) = (Batches(store, resolved(store, noise_start=level))(7) for level in (0, 1))
    assert torch.equal(quiet.blocks.anchors, loud.blocks.anchors)
    assert torch.equal(quiet.blocks.tokens, loud.blocks.tokens)


def test_a_run_feeds_the_drafter_the_logged_noise_and_evaluation_none(store, tmp_path, monkeypatch):
    before, fed, context = snapshot(store.path), [], Drafter.context

    def spy(drafter, states):
        is_loadings_trial = len(states) == 2
        if not isinstance(states, FakeTensor) and not is_loadings_trial:  # the cost estimate's trace has fake tensors
            fed.append((torch.is_grad_enabled(), states))
        return context(drafter, states)

    monkeypatch.setattr(Drafter, "context", spy)
    flags = {"steps": 11, "noise_warmup": 0.36, "noise_start": 0.4, "noise_end": 0.1}
    train("run", store=store.path, out=tmp_path / "r", log_every=1, eval_every=5, **flags, **SMALL_DRAFTER)
    train("eval", tmp_path / "r", store=store.path)

    logged = [line["noise"] for line in read_lines(tmp_path / "r/metrics.jsonl")]
    assert [logged[index] for index in (0, 2, 4, 10)] == pytest.approx([0, 0.2, 0.4, 0.1])
    batches = Batches(store, resolved(store, **flags))
    trained = [states for training, states in fed if training]
    for step, (states, level) in enumerate(zip(trained, logged, strict=True), 1):
        noise = states - torch.cat([each.hidden for each in batches(step)[0].documents])
        assert noise[:, :2].std().item() == pytest.approx(level, rel=0.06) and not noise[:, 2].any()
    judged = [states for training, states in fed if not training]
    exact = [each.hidden for each in store.documents("val")]
    assert all(torch.equal(got, expected) for got, expected in zip(judged, exact * 4, strict=True))
    assert snapshot(store.path) == before


def test_the_controls_states_owe_nothing_to_the_stored_ones(store):
    control = decoder(store, resolved(store, control=True))
    states = control.clean(LONG)
    assert torch.equal(
        states, control.clean(replace(LONG, encoded=[each * 0 for each in LONG.encoded], tokens=LONG.tokens * 0))
    )
    torch.testing.assert_close(states.std(0), store.parts[0].tensor("statistics/std"), rtol=0.08, atol=0)
