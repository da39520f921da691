"""A conversation falls in one split, and no document stands in both."""

from types import SimpleNamespace

import numpy as np
import pytest

from dflash_extract.plan.splitting import split_members
from dflash_shared import open_store
from dflash_shared.store import layout
from support.helpers import chat, extract, growing_log, write_rows


def members(hashes, families, fraction, version=2):
    index = np.zeros(len(hashes), layout.DOCUMENT)
    index["hash"] = index["opening"] = hashes
    corpus = SimpleNamespace(index=index, families=families, answers=np.zeros(0, layout.ANSWER))
    return split_members(corpus, fraction, [], version)


@pytest.mark.parametrize("version", [1, 2])
def test_validation_is_capped_and_copies_stay_together(version):
    hashes = np.random.default_rng(0).integers(2**63, size=50_000)
    held = [len(members(hashes, hashes, fraction, version)["val"]) for fraction in (0, 1e-9, 0.01, 0.5, 1)]
    assert held == [0, 1, 500, 2000, 50_000]
    each_twice = np.tile(hashes[:101], 2)
    first, second = np.split(members(each_twice, each_twice, 0.255, version)["val"], 2)
    assert len(first) and (first + 101 == second).all()
    assert not len(members(hashes[:1], hashes[:1], 0.9, version)["val"])


@pytest.mark.parametrize("openings", [1, 2, 30, 100])
def test_conversations_with_a_common_opening_are_not_torn_apart(openings, capsys):
    last = np.concatenate([np.random.default_rng(openings).permutation(100), np.full(100, -1)])  # half are one row
    hashes = np.stack([1000 + last % openings, 2000 + last, last], 1).flatten()
    families = last.repeat(3)
    train, val = members(hashes, families, 0.1).values()
    assert not set(hashes[train]) & set(hashes[val])
    assert not set(families[train]) & set(families[val])
    assert 20 <= len(set(families[val])) <= 24
    left_out = len(hashes) - len(train) - len(val)
    assert bool(left_out) == (openings <= 2) == (f"copy in training: {left_out}" in capsys.readouterr().err)


def test_the_rows_of_a_growing_log_stay_together_even_across_an_append(target, tmp_path):
    def openings(split):
        return {tuple(document.tokens[:48].tolist()) for document in open_store(tmp_path / "s").documents(split)}

    flags = {"model": target, "store": tmp_path / "s"}
    rows = [row for seed in range(8) for row in growing_log(3, seed)]
    extract("run", data=write_rows(tmp_path / "a.jsonl", rows), val_fraction=0.25, **flags)
    held = openings("val")
    assert len(held) == 2 and not held & openings("train")

    rows = [row for seed in range(8) for row in growing_log(4, seed)]
    extract("run", data=write_rows(tmp_path / "b.jsonl", rows), append=True, val_fraction=0.9, **flags)
    assert openings("val") == held and not held & openings("train")


def test_a_log_that_masks_or_rewrites_its_history_stays_together(target, tmp_path):
    def rows(turns):
        for n in range(12):
            history = [f"question {n:02}", "an answer"] * (turns - 1)
            yield {"prompt": chat(*history, f"question {n:02}")["messages"], "completion": f"turn {turns}"}

    def openings(split):
        return {tuple(document.tokens[:18].tolist()) for document in open_store(tmp_path / "s").documents(split)}

    flags = {"model": target, "store": tmp_path / "s", "val_fraction": 0.25}
    extract("run", data=write_rows(tmp_path / "a.jsonl", [*rows(1), *rows(2)]), **flags)
    extract("run", data=write_rows(tmp_path / "b.jsonl", rows(3)), append=True, **flags)
    assert len(openings("val")) == 3 and not openings("val") & openings("train")
