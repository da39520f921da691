"""`--bits` in `run`, `convert` and `--append`."""

import random
import shutil

import pytest
import torch

from dflash_shared import open_store
from support.helpers import SMALL_DRAFTER, WIDTH, extract, read_lines, snapshot, token_rows, train, write_rows


@pytest.fixture(scope="module")
def flags(store_flags):
    return {name: value for name, value in store_flags.items() if name != "codec"} | {"bits": 1.5, "final_hidden": True}


@pytest.fixture(scope="module")
def coded(flags, tmp_path_factory):
    path = tmp_path_factory.mktemp("bits") / "store"
    extract("run", store=path, **flags)
    return path


def states(path, split="train"):
    return torch.cat([document.hidden for document in open_store(path).documents(split)])


def lost_share(path, exact):
    """Of the variance of the exact store's standardised channels."""
    kept = [exact.layers.index(layer) for layer in open_store(path).layers]
    original = states(exact.path)[:, kept]
    return float(((states(path) - original) / original.std(0)).square().mean())


def test_the_store_has_the_bits_asked_for_and_exact_validation_states(coded, store):
    facts = extract.json("info", coded)
    assert (facts["codec"], facts["bits"]) == ("principal", 1.5)
    assert open_store(coded).read("train", 0, [0]).encoded[0].shape[1] == 1.5 * 3 * WIDTH / 8
    assert lost_share(coded, store) < 0.2
    assert torch.equal(states(coded, "val"), states(store.path, "val"))


def test_a_dry_run_foretells_its_size(coded, flags, tmp_path):
    facts = extract.json("run", store=tmp_path / "s", dry_run=True, **flags)
    assert (facts["codec"], facts["bits"]) == ("principal", 1.5)
    assert facts["bytes"] == facts["codecs"]["principal"]["bytes"]
    per_token = {name: size["bytes_per_token"] for name, size in facts["codecs"].items()}
    splits = open_store(coded).manifest.splits
    saved = (3 * (WIDTH / 2 + 2) - 18) * splits["train"].rows / facts["tokens"]
    assert per_token["int4"] - per_token["principal"] == pytest.approx(saved, abs=0.01)
    assert "with --bits 1.5" in extract("run", store=tmp_path / "s", dry_run=True, **flags)


def test_converting_an_exact_store_gives_the_same_id_and_error(coded, store, tmp_path):
    facts = extract.json("convert", store.path, tmp_path / "copy", bits=1.5)
    assert facts["id"] == extract.json("info", coded)["id"]
    assert lost_share(tmp_path / "copy", store) == pytest.approx(lost_share(coded, store), rel=0.1)


def test_fewer_bits_or_layers_are_coded_again_and_more_bits_are_refused(coded, store, tmp_path):
    extract("convert", coded, tmp_path / "half", bits=0.75)
    assert lost_share(coded, store) < lost_share(tmp_path / "half", store) < 0.5
    assert open_store(tmp_path / "half").manifest.settings["rounded_before"] == ["--bits 1.5"]
    extract("convert", coded, tmp_path / "two", layers="0,4")
    assert open_store(tmp_path / "two").read("train", 0, [0]).encoded[0].shape[1] == 1.5 * 2 * WIDTH / 8
    assert lost_share(tmp_path / "two", store) < 0.5
    extract("convert", coded, tmp_path / "same")
    assert torch.equal(states(tmp_path / "same"), states(coded))
    assert "--bits 2 cannot bring back what --bits 1.5" in extract.refusal("convert", coded, tmp_path / "x", bits=2)
    assert "--codec joint cannot" in extract.refusal("convert", coded, tmp_path / "x", codec="joint")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"bits": 0.2}, "--bits '0.2' is not valid"),
        ({"bits": 2.5}, "--bits '2.5' is not valid"),
        ({"bits": "nan"}, "--bits 'nan' is not valid"),
        ({"codec": "int4"}, "give only one of them"),
        ({"bits": 0.25, "layers": 2}, "raise it, or store more --layers"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_written(flags, store, tmp_path, changes, words):
    assert words in extract.refusal("run", store=tmp_path / "s", **flags | changes)
    assert words in extract.refusal("convert", store.path, tmp_path / "s", **{"bits": 1} | changes)
    assert not list(tmp_path.rglob("*.json"))


def test_a_resume_or_an_append_with_another_coding_is_refused(coded, flags, store, tmp_path):
    assert "--bits 1.5 (now 1.0)" in extract.refusal("run", store=coded, **flags | {"bits": 1})
    more = {"model": flags["model"], "data": write_rows(tmp_path / "d.jsonl", token_rows(3, seed=9)), "append": True}
    assert "--bits 1.5 (now unset)" in extract.refusal("run", store=coded, codec="int4", **more)
    assert "--bits unset (now 1.0)" in extract.refusal("run", store=store.path, bits=1, **more)


def test_damage_is_named_and_repaired_to_the_same_bytes(coded, flags, tmp_path):
    copy = shutil.copytree(coded, tmp_path / "s")
    shard = copy / "train/hidden/joint/c/1/0"
    shard.write_bytes(shard.read_bytes()[:-9])
    assert "train/hidden/joint/c/1/0" in str(extract.problems(copy))
    (copy / "codec/band_bytes/c/0").unlink()
    extract("run", store=copy, **flags)
    assert snapshot(copy) == snapshot(coded)
    assert extract.json("verify", copy, model=flags["model"])["ok"]


def test_a_plan_made_without_the_target_gives_the_same_store(coded, flags, tmp_path):
    extract("run", store=tmp_path / "s", plan_only=True, **flags)
    extract("run", store=tmp_path / "s", **flags)
    assert snapshot(tmp_path / "s") == snapshot(coded)


def rows_of(vocabulary, seed):
    rng = random.Random(seed)
    return [{"input_ids": rng.choices(vocabulary, k=30), "loss_mask": [0] * 5 + [1] * 25} for _ in range(80)]


@pytest.mark.parametrize("coding", [{"bits": 1.5}, {"codec": "joint"}])
def test_an_append_warns_of_unlike_data_and_only_of_that(target, tmp_path, coding):
    def notes(name, rows, **more):
        data = write_rows(tmp_path / f"{name}.jsonl", rows)
        return extract.notes("run", model=target, data=data, store=tmp_path / "s", **more)

    notes("first", rows_of(range(4, 9), seed=0), **coding)
    assert "warning" not in notes("alike", rows_of(range(4, 9), seed=1), append=True)
    warning = notes("unlike", rows_of(range(9, 260), seed=2), append=True)
    assert "dB of the states of" in warning and "unlike.jsonl" in warning and "--add-store" in warning
    assert len(open_store(tmp_path / "s")) == 240
    assert extract.json("verify", tmp_path / "s", model=target)["ok"]


def test_training_reads_it_in_either_precision_and_beside_another_store(coded, store, tmp_path):
    def losses(name, path, **more):
        train("run", store=path, out=tmp_path / name, steps=8, log_every=1, lr=1e-2, **SMALL_DRAFTER, **more)
        return torch.tensor([line["loss"] for line in read_lines(tmp_path / name / "metrics.jsonl")])

    exact = losses("exact", store.path)
    control = losses("control", store.path, control=True)
    in_float32 = losses("coded", coded)
    assert 0 < (in_float32 - exact).norm() < 0.6 * (control - exact).norm()
    torch.testing.assert_close(losses("rounded", coded, precision="bfloat16"), in_float32, rtol=0.02, atol=0)
    assert losses("both", coded, add_store=store.path, layers="0,4").isfinite().all()
