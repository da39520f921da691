import pytest

from support.helpers import extract, make_target, train


@pytest.mark.slow
def test_eval_says_when_the_store_is_of_other_weights(store, store_flags, run, tmp_path):
    other_store = tmp_path / "store"
    extract("run", **store_flags | {"model": make_target(tmp_path / "model", seed=1), "store": other_store})
    train("export", run, out=tmp_path / "exported")
    for drafter in (run, tmp_path / "exported"):
        assert train.json("eval", drafter, store=store.path, limit=2)["same_target"] is True
        assert train.json("eval", drafter, store=other_store, limit=2)["same_target"] is False
