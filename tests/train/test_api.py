"""The functions for notebooks do what the commands do."""

import pytest
import torch

from dflash_shared import DFlashError
from dflash_train import api
from support.helpers import SMALL_DRAFTER, results, snapshot, train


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


@pytest.mark.parametrize(
    ("settings", "told"),
    [({"stepps": 1}, '^"stepps" is not .* "steps"'), ({"lr": -1}, "^--lr"), ({"mix": 2}, "^--mix")],
)
def test_a_bad_setting_is_named(settings, told):
    with pytest.raises(DFlashError, match=told):
        api.train(store="unused", out="unused", **settings)


def test_documents_have_a_length_an_index_and_a_source_and_are_still_an_iterator(store):
    listed = [each.tokens.tolist() for each in store.documents()]
    assert len(store) == len(store.documents()) == len(listed) == 40
    assert [each.tokens.tolist() for each in store] == listed
    assert store[-1].tokens.tolist() == store.documents("val")[-1].tokens.tolist() == listed[-1]
    assert [each.source for each in store[2:4]] == ["data", "data"]
    documents = store.documents()
    next(documents)
    assert [each.tokens.tolist() for each in documents] == listed[1:]
    with pytest.raises(IndexError):
        store[40]
