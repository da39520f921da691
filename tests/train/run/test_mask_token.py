"""The default mask token has an embedding by which the first layer can tell a block's slots apart."""

import tomllib

import pytest

from dflash_shared.store.reader import open_store
from support.helpers import SMALL_DRAFTER, extract, load_target, make_target, resolved, train


def store_with_faint_rows(folder, data, rows, scale, tokenizer=True):
    target = make_target(folder / "m", tokenizer=tokenizer)
    model = load_target(target)
    model.get_input_embeddings().weight.data[rows] *= scale
    model.save_pretrained(target)
    extract("run", model=target, data=data, store=folder / "s")
    return open_store(folder / "s")


@pytest.mark.parametrize("scale", [0, 1e-3])
@pytest.mark.parametrize(("tokenizer", "faint", "expected"), [(True, [260], 3), (False, [261, 262, 263], 260)])
@pytest.mark.slow
def test_the_next_unused_token_takes_the_place_of_a_faint_one(data, tokenizer, faint, expected, scale, tmp_path):
    store = store_with_faint_rows(tmp_path, data, faint, scale, tokenizer)
    assert resolved(store).mask_token_id == expected


@pytest.mark.slow
def test_a_run_keeps_a_zero_row_that_it_began_with_and_is_warned(data, tmp_path):
    store = store_with_faint_rows(tmp_path, data, [260], 0)
    flags = {"store": store.path, "out": tmp_path / "r", "steps": 2} | SMALL_DRAFTER
    warning = "the mask token 260 has an embedding of (almost) zero"
    assert warning not in train.notes("run", dry_run=True, **flags)
    assert warning in train.notes("run", mask_token_id=260, **flags)
    assert warning in train.notes("run", **flags)
    assert tomllib.loads((tmp_path / "r/config.toml").read_text())["mask_token_id"] == 260
