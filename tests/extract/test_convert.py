import pytest
import torch

from dflash_shared import open_store
from helpers import extract, snapshot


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


def test_a_joint_store_can_lose_layers_and_still_match_the_target(store, target, tmp_path):
    extract("convert", store.path, tmp_path / "a", codec="joint")
    extract("convert", tmp_path / "a", tmp_path / "b", layers="0,4")
    for whole, less in zip(*(open_store(tmp_path / name).documents() for name in "ab"), strict=True):
        torch.testing.assert_close(whole.hidden[:, [0, 2]], less.hidden)
    assert extract.json("verify", tmp_path / "b", model=target)["ok"]
    assert "cannot bring back" in extract.refusal("convert", tmp_path / "a", tmp_path / "c", codec="int2")
