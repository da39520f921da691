"""The defaults that follow a run's length or kind: the noise level, Muon's momentum and the strict selector."""

import shutil

import pytest

from dflash_shared.settings import read_toml
from dflash_shared.storage.sealed import sealed, unsealed
from dflash_train.sweep.plan import plan, read_sweep
from support.helpers import SMALL_DRAFTER, read_lines, resolved, results, train

pytestmark = pytest.mark.usefixtures("no_estimate")


def test_the_default_noise_is_relative_and_grows_with_the_epochs_however_they_are_given(store):
    by_epochs = [resolved(store, steps=None, epochs=epochs) for epochs in (1, 6, 20, 200)]
    levels = [settings.noise_start for settings in by_epochs]
    assert 0 == levels[0] < levels[1] < levels[2] < levels[3] <= 2.5
    for settings in by_epochs:
        assert (settings.noise_scale, settings.noise_layers) == ("relative", store.layers[:-1])
        assert resolved(store, steps=settings.steps).noise_start == settings.noise_start
    assert resolved(store, steps=by_epochs[1].steps, fraction=0.3).noise_start > levels[1]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"noise_start": 0.5}, (0.5, 0.1, "absolute")),
        ({"noise_end": 0.02}, (0.05, 0.02, "absolute")),
        ({"noise_scale": "absolute"}, (0.05, 0.01, "absolute")),
        ({"noise_start": 0.5, "noise_scale": "relative"}, (0.5, 0.1, "relative")),
    ],
)
def test_a_given_level_is_absolute_unless_the_scale_says_otherwise(store, given, expected):
    settings = resolved(store, steps=1000, **given)
    assert (settings.noise_start, settings.noise_end, settings.noise_scale) == expected


def test_a_run_prints_the_level_that_it_logs_and_one_that_continues_it_follows_the_total(store, tmp_path):
    def noise_of(run):
        config = read_toml(str(tmp_path / run / "config.toml"))
        return config["noise_start"], config["noise_scale"]

    flags = {"store": store.path, "log_every": 1, "eval_every": 0}
    notes = train.notes("run", out=tmp_path / "a", steps=10, **flags, **SMALL_DRAFTER)
    level, _ = noise_of("a")
    assert f"epochs: {level:g} after its ramp" in notes
    assert max(line["noise"] for line in read_lines(tmp_path / "a/metrics.jsonl")) == level > 0

    train("run", out=tmp_path / "longer", from_checkpoint=tmp_path / "a", steps=20, **flags)
    assert noise_of("longer") == (resolved(store, steps=20).noise_start, "relative") != noise_of("a")
    train("run", out=tmp_path / "given", from_checkpoint=tmp_path / "a", steps=11, noise_start=0.3, **flags)
    assert noise_of("given") == (0.3, "absolute")


def test_a_run_with_the_default_noise_resumes_by_its_config_and_by_its_command_in_turn(store, tmp_path):
    flags = SMALL_DRAFTER | {"store": store.path, "out": tmp_path / "run", "steps": 10, "checkpoint_every": 5}
    train("run", **flags)
    unbroken = results(tmp_path / "run")
    assert read_toml(str(tmp_path / "run/config.toml"))["noise_start"] > 0
    for again in {"config": tmp_path / "run/config.toml", "out": tmp_path / "run"}, flags:
        shutil.rmtree(tmp_path / "run/checkpoints/step-0000010")
        train("run", **again)
        assert results(tmp_path / "run") == unbroken


def test_only_a_short_run_gets_less_momentum(store):
    assert [resolved(store, optimizer="muon", steps=steps).muon_momentum for steps in (2000, 2001)] == [0.85, 0.95]
    assert resolved(store, optimizer="muon", steps=10, muon_momentum=0.95).muon_momentum == 0.95


def test_the_selector_is_strict_also_under_the_config_of_another_kind(store, tmp_path):
    train("run", store=store.path, out=tmp_path / "dflash", steps=1, **SMALL_DRAFTER)
    notes = train.notes("run", config=tmp_path / "dflash/config.toml", out=tmp_path / "dflash2", drafter="dflash2")
    assert read_toml(str(tmp_path / "dflash2/config.toml"))["strict_selector"] and "no effect" not in notes


EARLIER = {"noise_start": 0.05, "muon_momentum": 0.95, "no_strict_selector": True}


def test_a_run_with_the_earlier_defaults_resumes_with_them(store, tmp_path):
    flags = SMALL_DRAFTER | {"store": store.path, "out": tmp_path / "run", "steps": 4, "checkpoint_every": 2}
    flags |= {"optimizer": "muon", "drafter": "dflash2"}
    train("run", **flags | EARLIER)
    unbroken = results(tmp_path / "run")
    record = unsealed((tmp_path / "run/run.json").read_bytes())
    del record["continuation"]["has_default_noise"]
    (tmp_path / "run/run.json").write_text(sealed(record))
    shutil.rmtree(tmp_path / "run/checkpoints/step-0000004")
    train("run", **flags)
    assert results(tmp_path / "run") == unbroken


def test_a_sweep_with_the_earlier_defaults_keeps_its_runs(store, tmp_path):
    def planned(record, text):
        (tmp_path / "sweep.toml").write_text(f'[base]\nstore = "{store.path}"\nsteps = 40\ndrafter = "dflash2"\n{text}')
        record, (job,) = plan(read_sweep(str(tmp_path / "sweep.toml")), "out", record)
        return record, job

    record, earlier = planned(None, "noise_start = 0.05\nmuon_momentum = 0.95\nstrict_selector = false")
    del record.known[earlier.run.name]["settings"]["causal_sliding"]  # which no earlier release had
    _, again = planned(record, "")
    assert (again.run.name, again.train.noise_start, again.train.muon_momentum) == (earlier.run.name, 0.05, 0.95)
    assert again.train.strict_selector is False
    assert planned(record, "noise_start = 0.1")[1].run.name != earlier.run.name
