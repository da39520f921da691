"""Which runs a sweep has, in what order and under what names, and what it refuses before any starts."""

import pytest

from dflash_shared.upgrade.runs import match_earlier_run
from dflash_train.sweep.plan import plan, read_sweep
from support.helpers import SMALL_DRAFTER, train

NEWER_SETTINGS = ("convolutions", "strict_selector")


def planned_jobs(file):
    _, jobs = plan(read_sweep(str(file)), "out", None)
    return jobs


@pytest.mark.parametrize(
    ("tables", "words"),
    [
        ({"variants": {"a": {}, "b": {"layers": [1]}}}, ['variant "b"', "needs layer 1"]),
        ({"grid": {"los": ["ce"]}}, ['"los" is not a setting', 'did you mean "loss"']),
        ({"grid": {"loss": ["ce", "mse"]}}, ['variant "loss=mse"', "not valid"]),
        ({"grid": {"loss": "ce"}}, ["not a list"]),
        ({"grid": {"seed": [1, 2]}}, ["seeds = [0, 1, 2]"]),
        ({"grid": {"lr": [1]}, "variants": {"a": {"lr": 2}}}, ["both [grid]"]),
        ({"grid": {name: list(range(1, 30)) for name in ("lr", "gamma", "clip")}}, ["more than 10,000 runs"]),
        ({"variants": {"a": {"seeds": [1]}}}, ["above the first"]),
        ({"steps": 4}, ["move it under [base]"]),
        ({"variant": {"a": {}}}, ['did you mean "variants"']),
        ({"seeds": []}, ["seeds", "at least 1"]),
        ({"baseline": "none"}, ["choose among base"]),
        ({"eval": {"split": "test"}}, ["[eval]", "split"]),
        ({"eval": {"store": "nowhere"}}, ["no store at nowhere"]),
        ({"eval": {"checkpoint": 3}}, ["use last"]),
    ],
)
def test_a_fault_in_any_variant_is_named_before_anything_starts(store, tables, words, sweep_file, tmp_path):
    line = train.refusal("sweep", sweep_file(store.path, **tables), out=tmp_path / "out")
    for expected in ["sweep.toml", *words]:
        assert expected in line
    assert not (tmp_path / "out").exists()


def test_variants_must_be_evaluated_on_the_same_documents(store, own_answers, sweep_file, tmp_path):
    file = sweep_file(store.path, grid={"store": [str(store.path), str(own_answers.path)]})
    assert "under [eval]" in train.refusal("sweep", file, out=tmp_path / "out")


def test_jobs_go_seed_by_seed_and_equal_variants_share_one(store, sweep_file):
    variants = {"a": {}, "b": {"loss": "ce"}, "same as a": {"loss": "kl"}}
    jobs = planned_jobs(sweep_file(store.path, variants=variants, seeds=[5, 2]))
    assert [job.label for job in jobs] == ["a, seed 5", "b, seed 5", "a, seed 2", "b, seed 2"]
    assert [job.train.seed for job in jobs] == [5, 5, 2, 2]


def test_any_setting_that_varies_makes_another_run(store, sweep_file):
    grid = {"precision": ["float32", "bfloat16"], "prefetch": [0, 2]}
    assert len(planned_jobs(sweep_file(store.path, grid=grid))) == 4


def test_other_starting_weights_under_the_same_name_make_another_run(store, run, sweep_file, tmp_path):
    train("run", store=store.path, out=tmp_path / "other", steps=1, **SMALL_DRAFTER)
    file = sweep_file(store.path, {"init": str(tmp_path / "d")})
    names = []
    for start in (run, tmp_path / "other", run):
        train("export", start, out=tmp_path / "d", overwrite=True)
        (job,) = planned_jobs(file)
        names.append(job.run.name)
    assert names[0] == names[2] != names[1]


def test_a_run_from_before_lilicorr_keeps_its_name_and_convolutions_make_another(store, sweep_file):
    variants = {"dflash2": {"drafter": "dflash2"}, "plain": {"drafter": "lilicorr"}}
    variants["convolved"] = {"drafter": "lilicorr", "convolutions": True}
    file = read_sweep(str(sweep_file(store.path, variants=variants)))
    record, jobs = plan(file, "out", None)
    assert len(jobs) == 3
    identity = record.known[jobs[0].run.name]
    earlier = {name: value for name, value in identity["settings"].items() if name not in NEWER_SETTINGS}
    record.known = {"old": identity | {"settings": earlier}}
    assert plan(file, "out", record)[1][0].run.name == "old"


def test_a_sweep_from_before_the_local_start_resumes_without_it_however_often_it_is_planned(store, sweep_file):
    record, jobs = plan(read_sweep(str(sweep_file(store.path, {"local_start": False}))), "out", None)
    for identity in record.known.values():
        del identity["settings"]["local_start"]
    file = read_sweep(str(sweep_file(store.path)))
    for _ in range(2):
        record, again = plan(file, "out", record)
        assert [(job.run.name, job.train.local_start) for job in again] == [(job.run.name, False) for job in jobs]
    asked_for = read_sweep(str(sweep_file(store.path, {"local_start": True})))
    assert plan(asked_for, "out", record)[1][0].run.name != jobs[0].run.name
    assert plan(file, "out", None)[1][0].run.name != jobs[0].run.name


def test_a_sweep_from_before_wide_targets_had_a_sampled_softmax_keeps_its_runs(store, sweep_file):
    record, (job, *_) = plan(read_sweep(str(sweep_file(store.path))), "out", None)
    identity = record.known[job.run.name]
    wanted = identity | {"settings": identity["settings"] | {"train_vocab": 32768}}
    earlier = {name: value for name, value in identity["settings"].items() if name != "muon_ns_steps"}
    known = {f"with {size}": identity | {"settings": earlier | {"train_vocab": size}} for size in (2048, 0)}

    by_default = read_sweep(str(sweep_file(store.path))).variants[0]
    name, kept = match_earlier_run(known, wanted, by_default.settings.model_fields_set)
    assert (name, kept["train_vocab"]) == ("with 0", 0)
    asked_for = read_sweep(str(sweep_file(store.path, {"train_vocab": 32768}))).variants[0]
    assert match_earlier_run(known, wanted, asked_for.settings.model_fields_set) is None


def test_an_uncorrected_run_is_kept_with_a_warning_unless_it_has_a_corrected_twin(store, sweep_file, capsys):
    file = read_sweep(str(sweep_file(store.path, {"train_vocab": 150})))
    record, (job, *_) = plan(file, "out", None)
    identity = record.known.pop(job.run.name)
    for name, is_corrected in (("uncorrected", False), ("corrected", True)):
        record.known[name] = identity | {"settings": identity["settings"] | {"vocab_correction": is_corrected}}
        assert plan(file, "out", record)[1][0].run.name == name
        assert ("biased sampled softmax" in capsys.readouterr().err) != is_corrected
