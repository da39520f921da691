"""Statistics and codecs are fitted to a sample that stands for the store's tokens."""

import random

import numpy as np
import pytest
import torch

from dflash_extract.calibrate.sample import Sample, Sampled, measure_states
from dflash_shared import open_store
from support.helpers import branching_rows, extract, make_target, write_rows


def test_statistics_leave_out_first_tokens_and_sinks():
    states = torch.randn(4, 50, 2, 8, generator=torch.Generator().manual_seed(0)) * 3 + 1
    usual = torch.cat([states[:, 1:7], states[:, 8:]], 1).flatten(0, 1)
    states[:, 0] = 9  # too small to count as a sink
    states[:, 7] = 26_000
    found = measure_states(states)
    assert found.tokens == len(usual)
    torch.testing.assert_close(found.mean, usual.mean(0))
    torch.testing.assert_close(found.std, usual.std(0, correction=0))


def distinct_states(store):
    """One state for each prefix that the store's documents have, but for their first tokens."""
    by_prefix = {}
    for document in store:
        tokens = tuple(document.tokens.tolist())
        by_prefix |= {tokens[: end + 1]: state for end, state in enumerate(document.hidden) if end}
    return torch.stack(list(by_prefix.values()))


def distance(store, states):
    """Of the store's mean from that of these states, in their standard deviations."""
    mean, _ = store.mean_and_std(store.layers)
    return float(((mean - states.mean(0)) / states.std(0)).square().mean().sqrt())


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gemma2"], ids=["packed", "padded"])
def test_a_system_prompt_weighs_as_little_as_its_one_copy_in_the_store(family, tmp_path):
    rng = random.Random(0)
    rows = [
        {"input_ids": [5] * 200 + rng.choices(range(9, 260), k=40), "loss_mask": [0] * 200 + [1] * 40}
        for _ in range(120)
    ]
    flags = {"model": make_target(tmp_path / "m", family), "data": write_rows(tmp_path / "d.jsonl", rows)}
    extract("run", store=tmp_path / "s", codec="bf16", val_fraction=0, **flags)
    store = open_store(tmp_path / "s")
    assert distance(store, distinct_states(store)) < 0.15
    assert distance(store, torch.cat([document.hidden[1:] for document in store])) > 0.3


@pytest.mark.slow
def test_an_answer_after_a_very_long_prompt_is_measured(tmp_path):
    target = make_target(tmp_path / "m", max_position_embeddings=20_000, num_hidden_layers=2)
    answer = random.Random(0).choices(range(9, 260), k=1500)
    rows = [{"input_ids": [5] * 16_500 + answer, "loss_mask": [0] * 16_500 + [1] * 1500}]
    flags = {"data": write_rows(tmp_path / "d.jsonl", rows), "max_length": 20_000, "layers": 0, "top_k": 0}
    extract("run", model=target, store=tmp_path / "s", codec="bf16", **flags)
    store = open_store(tmp_path / "s")
    torch.testing.assert_close(store.mean_and_std([0])[1], store[0].hidden[1:].std(0), rtol=0.02, atol=0)


def sample_of_rows(rows, shares_prefixes):
    documents = sorted({tuple(row["input_ids"]) for row in rows})
    leaves = [one for one in documents if not any(other != one and other[: len(one)] == one for other in documents)]
    return Sample("train", [Sampled(0, "", np.array(tokens)) for tokens in leaves], 1, shares_prefixes)


def in_pieces(sample):
    """A `StateSource` whose state is the token's id and position."""
    for document, own in zip(sample.documents, sample.owned, strict=True):
        positions = np.arange(own.position, len(document.tokens))
        for some in np.array_split(positions, -(-len(positions) // 10)):
            states = np.stack([document.tokens[some], some], axis=1)[:, None]
            yield own.start + some - own.position, torch.from_numpy(states).float()


@pytest.mark.parametrize("shares_prefixes", [True, False])
@pytest.mark.parametrize("seed", range(5))
def test_a_sample_of_all_documents_measures_each_distinct_prefix_once(seed, shares_prefixes, monkeypatch):
    monkeypatch.setattr("dflash_extract.calibrate.sample.MIN_SHARED_TOKENS", 1)
    rows = branching_rows(30, seed)
    prefixes = {tuple(row["input_ids"][: end + 1]) for row in rows for end in range(1, len(row["input_ids"]))}
    pieces = list(sample_of_rows(rows, shares_prefixes).measured(in_pieces))
    assert all(piece[0, 0, 1] == 0 for piece in pieces)
    measured = torch.cat([piece[1:, 0] for piece in pieces]).tolist()
    assert sorted(measured) == sorted([prefix[-1], len(prefix) - 1] for prefix in prefixes)
