"""A number that is far too large is refused at once, by its flag's name."""

from types import SimpleNamespace

import psutil
import pytest

from dflash_extract.settings import ExtractSettings, GenerateSettings, PreviewSettings, VerifySettings
from dflash_shared.settings import flag
from dflash_train.run import resolve
from dflash_train.settings import EvalSettings, TrainSettings
from support.helpers import SMALL_DRAFTER, extract, train

DATA = {"model": "absent", "data": "absent"}
COMMANDS = [
    (extract, ["generate"], GenerateSettings, DATA | {"out": "out"}),
    (extract, ["preview"], PreviewSettings, DATA),
    (extract, ["run"], ExtractSettings, DATA | {"store": "absent"}),
    (extract, ["verify", "absent"], VerifySettings, {}),
    (train, ["run"], TrainSettings, {"store": "absent", "out": "out"}),
    (train, ["eval", "absent"], EvalSettings, {"store": "absent"}),
]


@pytest.mark.parametrize(
    ("program", "words", "kind", "required"), COMMANDS, ids=lambda value: getattr(value, "__name__", "")
)
def test_no_flag_takes_an_integer_beyond_64_bits(program, words, kind, required):
    names = [name for name, field in kind.model_fields.items() if field.annotation in (int, int | None)]
    assert names
    for name in names:
        assert f"{flag(name)} '{10**20}' is not valid" in program.refusal(*words, **required | {name: 10**20})


@pytest.mark.parametrize(("name", "value"), [("epochs", 10**9), ("block_size", 100_000), ("lr", 1e300)])
def test_a_refusal_states_the_limit(name, value):
    error = train.refusal("run", store="absent", out="out", **{name: value})
    assert flag(name) in error and "less than or equal to" in error


def test_a_temperature_that_would_overflow_the_logits():
    assert "--temperature '1e-320' is not valid" in extract.refusal("generate", out="out", temperature=1e-320, **DATA)


def test_a_large_store_allows_fewer_epochs(store, tmp_path, monkeypatch):
    monkeypatch.setattr(resolve, "_MOST_COUNTED_DOCUMENTS", 10 * len(store.index("train")))
    flags = SMALL_DRAFTER | {"store": store.path, "out": tmp_path / "r", "dry_run": True}
    assert "--epochs 11 is more than the 10 " in train.refusal("run", epochs=11, **flags)


def test_a_run_that_the_machine_cannot_hold_is_refused_with_the_flags_that_make_it_smaller(
    store, tmp_path, monkeypatch
):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=10**6))
    flags = SMALL_DRAFTER | {"block_size": 64, "head_dim": 256}
    error = train.refusal("run", store=store.path, out=tmp_path / "r", steps=1, **flags)
    assert "a step needs about" in error and "--block-size, or with a smaller drafter" in error
    assert not (tmp_path / "r/run.json").exists()
