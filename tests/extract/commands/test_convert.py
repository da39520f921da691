import shutil
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from dflash_extract.calibrate import coding, fitting
from dflash_shared import open_store
from dflash_shared.store.reader import use_cache
from support.helpers import extract, snapshot, token_rows, write_rows


def document_pairs(one, other):
    pairs = list(zip(open_store(one).documents(), open_store(other).documents(), strict=True))
    assert pairs
    return pairs


@pytest.mark.parametrize("change", [{"codec": "int4"}, {"layers": "0,4"}, {"codec": "int2", "layers": "2"}], ids=str)
def test_a_converted_store_is_the_one_that_the_target_would_write(store, store_flags, change, tmp_path):
    before = snapshot(store.path)
    extract("convert", store.path, tmp_path / "converted", **change)
    extract("run", store=tmp_path / "direct", final_hidden=True, **store_flags | change)
    assert snapshot(tmp_path / "converted") == snapshot(tmp_path / "direct")
    assert snapshot(store.path) == before


def test_dropping_layers_does_not_round_again_and_rounding_again_is_recorded(store, target, tmp_path):
    extract("convert", store.path, tmp_path / "a", codec="int4")
    extract("convert", tmp_path / "a", tmp_path / "b", layers="2,4")
    for whole, less in document_pairs(tmp_path / "a", tmp_path / "b"):
        assert torch.equal(torch.stack(whole.encoded[1:]), torch.stack(less.encoded))
        torch.testing.assert_close(whole.hidden[:, 1:], less.hidden)
    extract("convert", tmp_path / "b", tmp_path / "c", codec="int2")
    assert open_store(tmp_path / "c").manifest.settings["rounded_before"] == ["int4"]
    assert extract.json("verify", tmp_path / "c", model=target)["ok"]
    assert "cannot bring back" in extract.refusal("convert", tmp_path / "a", tmp_path / "d", codec="bf16")


def test_the_same_command_resumes_and_any_other_is_refused(store, tmp_path):
    copy = tmp_path / "copy"
    extract("convert", store.path, copy, codec="int8")
    whole = snapshot(copy)
    for key in ("zarr.json", "commits/complete.json", "commits/train-000002.json", "train/hidden/0/c/1/0"):
        (copy / key).unlink()
    extract("convert", store.path, copy, codec="int8")
    assert "something other" in extract.refusal("convert", store.path, copy, codec="int4")
    assert "within the store" in extract.refusal("convert", copy, copy)
    assert "something other" in extract.refusal("convert", store.path, tmp_path)
    assert "needs layer 1" in extract.refusal("convert", store.path, tmp_path / "new", layers="1")
    assert snapshot(copy) == whole
    assert [entry.name for entry in tmp_path.iterdir()] == ["copy"]


@contextmanager
def as_on_another_device():
    """Fit the principal components with their signs flipped, which gives a store the same id and other tables."""
    fit = fitting.leading_components

    def flipped(*arguments):
        variances, directions = fit(*arguments)
        return variances, -directions

    with mock.patch.object(fitting, "leading_components", flipped):
        yield


@pytest.fixture(scope="module")
def bits_flags(store_flags):
    return {name: value for name, value in store_flags.items() if name != "codec"} | {"bits": 1.5}


@pytest.fixture(scope="module")
def twins(bits_flags, tmp_path_factory):
    """A folder with two extractions of the same data, `a` and `b`, that differ only in their tables."""
    folder = tmp_path_factory.mktemp("twins")
    extract("run", store=folder / "a", **bits_flags)
    with as_on_another_device():
        extract("run", store=folder / "b", **bits_flags)
    assert open_store(folder / "a").manifest.id == open_store(folder / "b").manifest.id
    assert snapshot(folder / "a/codec") != snapshot(folder / "b/codec")
    return folder


def test_a_cache_never_gives_states_that_were_encoded_with_other_tables(twins, tmp_path):
    def first_states(name, *, cached):
        store = open_store(twins / name)
        if cached:
            use_cache([store], tmp_path / "cache", 1 << 24)
        return store.documents()[0].hidden

    first_states("a", cached=True)
    assert torch.equal(first_states("b", cached=True), first_states("b", cached=False))


def test_a_conversion_is_not_resumed_from_an_extraction_with_other_tables(twins, tmp_path):
    extract("convert", twins / "a", tmp_path / "c")
    (tmp_path / "c/commits/train-000001.json").unlink()
    assert "another extraction" in extract.refusal("convert", twins / "b", tmp_path / "c")


def test_an_appended_part_keeps_the_tables_that_it_was_encoded_with(twins, bits_flags, tmp_path, monkeypatch):
    monkeypatch.setattr(coding, "_LEAST_GAIN_DB", float("inf"))  # so that it gets none of its own
    a = shutil.copytree(twins / "a", tmp_path / "a")
    b = shutil.copytree(twins / "b", tmp_path / "b")
    more = write_rows(tmp_path / "d.jsonl", token_rows(9, 1))
    with as_on_another_device():
        extract("run", store=a, append=True, **bits_flags | {"data": more})
        shutil.rmtree(a / "commits")
        extract("run", store=a, **bits_flags)
    assert snapshot(a / "codec") == snapshot(twins / "a/codec")

    shutil.copytree(a / "appended", b / "appended")
    assert "other tables" in extract.refusal("verify", b)
