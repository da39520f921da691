"""`--bits` in `run`, `convert` and `--append`."""

import random
import re
import shutil
from unittest import mock

import pytest
import torch

from dflash_extract.calibrate.fitting import fit_principal
from dflash_extract.calibrate.sample import measure_states
from dflash_extract.engines.transformers.runner import TransformersRunner
from dflash_shared import open_store
from dflash_shared.store.reader import Document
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
    assert re.search(r"^bits +1\.5$", extract("info", coded), re.M)
    assert not re.search("^bits", extract("info", store.path), re.M)
    assert lost_share(coded, store) < 0.2
    assert torch.equal(states(coded, "val"), states(store.path, "val"))


def test_a_dry_run_foretells_its_size(coded, flags, tmp_path):
    facts = extract.json("run", store=tmp_path / "s", dry_run=True, **flags)
    assert (facts["codec"], facts["bits"]) == ("principal", 1.5)
    assert facts["bytes"] == facts["codecs"]["principal"]["bytes"]
    per_token = {name: size["bytes_per_token"] for name, size in facts["codecs"].items()}
    splits = open_store(coded).manifest.splits
    saved = (3 * (WIDTH / 2 + 2) - 18) * splits["train"].stored_tokens / facts["tokens"]
    assert per_token["int4"] - per_token["principal"] == pytest.approx(saved, abs=0.01)
    assert "with --bits 1.5" in extract("run", store=tmp_path / "s", dry_run=True, **flags)


def test_converting_an_exact_store_gives_the_same_id_and_error(coded, store, tmp_path):
    facts = extract.json("convert", store.path, tmp_path / "copy", bits=1.5)
    assert facts["id"] == extract.json("info", coded)["id"]
    assert lost_share(tmp_path / "copy", store) == pytest.approx(lost_share(coded, store), rel=0.1)


@pytest.mark.slow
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
    assert "--codec int2 cannot bring back" in extract.refusal("convert", coded, tmp_path / "x", codec="int2")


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


@pytest.mark.slow
def test_a_plan_made_without_the_target_and_two_workers_give_the_same_store(coded, flags, tmp_path):
    extract("run", store=tmp_path / "s", plan_only=True, **flags)
    extract("run", store=tmp_path / "s", workers=2, **flags)
    assert snapshot(tmp_path / "s") == snapshot(coded)


def test_verify_names_the_one_array_if_the_states_are_not_the_targets(coded, flags, monkeypatch):
    monkeypatch.setattr(Document, "hidden", property(lambda self: -self.codec.decode(self.encoded)))
    problems = str(extract.problems(coded, model=flags["model"]))
    assert "train/hidden/joint/c/" in problems and "train/hidden/2" not in problems


def rows_of(vocabulary, seed, prefix=60, own=25):
    """Rows that all begin with one system prompt, of few tokens."""
    rng = random.Random(seed)
    system = random.Random(0).choices(range(4, 9), k=prefix)
    mask = [0] * prefix + [1] * own
    return [{"input_ids": system + rng.choices(vocabulary, k=own), "loss_mask": mask} for _ in range(80)]


@pytest.mark.slow
def test_a_long_system_prompt_does_not_take_the_answers_bits(target, tmp_path):
    data = write_rows(tmp_path / "d.jsonl", rows_of(range(9, 260), seed=0, prefix=400, own=12))
    extract("run", model=target, data=data, store=tmp_path / "exact", codec="bf16", val_fraction=0)
    extract("convert", tmp_path / "exact", tmp_path / "coded", bits=1)
    exact = torch.cat([document.hidden[400:] for document in open_store(tmp_path / "exact").documents()])
    decoded = torch.cat([document.hidden[400:] for document in open_store(tmp_path / "coded").documents()])
    for_answers_alone = fit_principal(
        measure_states([exact], with_covariance=True), exact[0].numel() // 8, exact.device
    )
    least_error = (for_answers_alone.decode(for_answers_alone.encode(exact)) - exact).norm()
    assert (decoded - exact).norm() < 1.5 * least_error  # it is 3 times that if every copy of the prompt counts


@pytest.mark.slow
def test_a_copy_is_repaired_after_its_source_has_grown(store, target, tmp_path):
    source = shutil.copytree(store.path, tmp_path / "source")
    extract("convert", source, tmp_path / "copy", bits=1)
    before = snapshot(tmp_path / "copy")
    extract(
        "run", model=target, data=write_rows(tmp_path / "d.jsonl", token_rows(9, seed=5)), store=source, append=True
    )
    (tmp_path / "copy/codec/mean/c/0/0").unlink()
    extract("convert", source, tmp_path / "copy", bits=1)
    assert snapshot(tmp_path / "copy").items() > before.items()


@pytest.mark.slow
def test_appended_data_gets_its_own_tables_only_if_it_is_of_another_kind(target, tmp_path):
    coding = {"bits": 1.5}
    kinds = [rows_of(range(4, 9), 0), rows_of(range(4, 9), 1), rows_of(range(9, 260), 2), rows_of(range(9, 260), 3)]
    files = [write_rows(tmp_path / f"{number}.jsonl", rows) for number, rows in enumerate(kinds)]
    flags = {"model": target, "val_fraction": 0}
    for store, first in ("s", coding), ("exact", {"codec": "bf16"}):
        for file, more in zip(files, [first] + [{"append": True}] * 3, strict=True):
            extract("run", data=file, store=tmp_path / store, **flags, **more)
    extract("run", data=files[2], store=tmp_path / "alone", **flags, **coding)
    extract("convert", tmp_path / "exact", tmp_path / "converted", **coding)

    def answers(documents):
        return torch.cat([document.hidden[60:] for document in documents])

    exact = answers(open_store(tmp_path / "exact")[160:240])
    least_error = (answers(open_store(tmp_path / "alone")) - exact).norm()
    for store in map(open_store, (tmp_path / "s", tmp_path / "converted")):
        assert [store.parts.index(part.tables_owner) for part in store.parts] == [0, 0, 2, 2]
        assert (answers(store[160:240]) - exact).norm() < 1.05 * least_error
        first = store[0].codec
        assert (first.decode(first.encode(exact)) - exact).norm() > 1.2 * least_error
    assert extract.json("verify", tmp_path / "s", model=target)["ok"]

    extract("convert", tmp_path / "s", tmp_path / "same")
    assert torch.equal(states(tmp_path / "same"), states(tmp_path / "s"))
    whole = snapshot(tmp_path / "s")
    for key in ("codec/zarr.json", "codec/scale/c/0/0", "commits/plan.json"):
        (tmp_path / "s/appended/2" / key).unlink()
        extract("run", data=files[2], store=tmp_path / "s", append=True, **flags)
        assert snapshot(tmp_path / "s") == whole

    short = write_rows(tmp_path / "short.jsonl", rows_of(range(4, 9), seed=3, prefix=4, own=50))
    with mock.patch.object(
        TransformersRunner, "forward", autospec=True, side_effect=TransformersRunner.forward
    ) as forward:
        extract("run", data=short, store=tmp_path / "s", append=True, max_length=40, **flags)
    assert max(len(tokens) for call in forward.call_args_list for tokens in call.args[1]) == 40


@pytest.mark.slow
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
    train("export", tmp_path / "coded", out=tmp_path / "drafter")
    assert "principal/1 at 1.5 bits a value" in (tmp_path / "drafter/README.md").read_text()
