import shutil

import pytest
import torch

from dflash_extract.plan import fitting
from dflash_shared import open_store
from support.helpers import extract, make_target, snapshot, token_rows, write_rows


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
    for whole, less in zip(*(open_store(tmp_path / name).documents() for name in "ab"), strict=True):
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
    assert [each.name for each in tmp_path.iterdir()] == ["copy"]


def test_a_joint_store_can_lose_layers_and_still_match_the_target(data, tmp_path):
    target = make_target(tmp_path / "m", hidden_size=64)  # wide enough for the layers to decide the components
    extract("run", model=target, data=data, store=tmp_path / "a", layers="0,1,2,3,4", codec="joint")
    extract("convert", tmp_path / "a", tmp_path / "b", layers="0,4")
    for whole, less in zip(*(open_store(tmp_path / name).documents() for name in "ab"), strict=True):
        torch.testing.assert_close(whole.hidden[:, [0, 4]], less.hidden)
    extract(
        "run", model=target, data=write_rows(tmp_path / "d.jsonl", token_rows(9, 1)), store=tmp_path / "b", append=True
    )
    assert extract.json("verify", tmp_path / "b", model=target, sample=49)["ok"]
    assert "cannot bring back" in extract.refusal("convert", tmp_path / "a", tmp_path / "c", codec="int2")


def test_states_are_never_decoded_with_the_tables_of_another_extraction(store_flags, tmp_path, monkeypatch):
    flags, more = store_flags | {"codec": "joint"}, write_rows(tmp_path / "d.jsonl", token_rows(9, 1))
    extract("run", store=tmp_path / "a", **flags)
    fit = fitting._principal_components
    monkeypatch.setattr(fitting, "_principal_components", lambda *given: (-fit(*given)[0], fit(*given)[1]))
    extract("run", store=tmp_path / "b", **flags)  # as on another device: the same id, and other tables

    one, other, uncached = (open_store(tmp_path / name) for name in "abb")
    for each in (one, other):
        each.use_cache(tmp_path / "cache", 1 << 24)
    assert torch.equal([next(each.documents()).hidden for each in (one, other)][1], next(uncached.documents()).hidden)

    extract("convert", tmp_path / "a", tmp_path / "c")
    (tmp_path / "c/commits/train-000001.json").unlink()
    assert "another extraction" in extract.refusal("convert", tmp_path / "b", tmp_path / "c")

    extract("run", store=tmp_path / "a", append=True, **flags | {"data": more})
    before = snapshot(tmp_path / "a/codec")
    shutil.rmtree(tmp_path / "a/commits")
    extract("run", store=tmp_path / "a", **flags)
    assert snapshot(tmp_path / "a/codec") == before
    shutil.copytree(tmp_path / "a/appended", tmp_path / "b/appended")
    assert "other tables" in extract.refusal("verify", tmp_path / "b")
