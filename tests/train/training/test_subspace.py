import pytest
import torch

from dflash_shared import open_store
from dflash_train import api
from dflash_train.settings import TrainSettings
from dflash_train.training.train import train
from support.helpers import SMALL_DRAFTER, extract, token_rows, write_rows

pytestmark = pytest.mark.usefixtures("no_estimate")


def trained(**settings):
    """Train in this process, since `api.train`'s child would not see a patch."""
    train(TrainSettings(**settings))
    return settings["out"]


@pytest.fixture(scope="module")
def coded(store, store_flags, tmp_path_factory):
    """Stores by name: two with tables of their own at 0.25 bits, one with a remainder, and one of exact states."""
    folder = tmp_path_factory.mktemp("coded")
    extract("convert", store.path, folder / "low", bits=0.25)
    extract("convert", store.path, folder / "remainder", bits=2)
    data = write_rows(folder / "other.jsonl", token_rows(60)[40:])
    flags = {name: value for name, value in store_flags.items() if name != "codec"} | {"data": data}
    extract("run", store=folder / "other", bits=0.25, **flags)
    return {name: folder / name for name in ("low", "other", "remainder")} | {"exact": store.path}


@pytest.fixture
def with_and_without(tmp_path, monkeypatch):
    """Train twice, the second time with no restriction, and return both drafters."""

    def drafters(**settings):
        settings = SMALL_DRAFTER | {"steps": 3} | settings
        first = trained(out=tmp_path / "with", **settings)
        monkeypatch.setattr("dflash_train.training.train.restrict_fc", lambda *_: None)
        return api.load_drafter(first), api.load_drafter(trained(out=tmp_path / "without", **settings))

    return drafters


@pytest.mark.parametrize(("added", "layers"), [([], [0, 2, 4]), (["other"], [0, 2, 4]), ([], [0, 4])])
@pytest.mark.slow
def test_adamw_leaves_fc_only_the_directions_of_its_training_states(coded, with_and_without, added, layers):
    paths = [coded[name] for name in ("low", *added)]
    drafter, unrestricted = with_and_without(store=paths[0], add_store=list(map(str, paths[1:])) or None, layers=layers)
    stores = [open_store(path) for path in paths]
    for store in stores:
        states = store.read("train", 0, layers).hidden
        torch.testing.assert_close(drafter.context(states), unrestricted.context(states), atol=1e-3, rtol=1e-3)

    codecs = [store.parts[0].codec("train", layers) for store in stores]
    scale = codecs[0].tables["scale"]
    span = torch.cat([codec.span() for codec in codecs], dim=1) / scale.view(-1, 1)
    dropped = torch.linalg.svd(span).U[:, span.shape[1] :].T * (scale * drafter.input_scale).flatten()
    assert drafter.fc(dropped).norm() < 1e-4 * unrestricted.fc(dropped).norm()


@pytest.mark.parametrize(
    "case", ["exact", "remainder", "muon", "control", "init", "added exact store", "parent on exact states"]
)
@pytest.mark.slow
def test_other_runs_keep_their_weights(coded, run, with_and_without, case):
    settings = {
        "exact": {"store": coded["exact"]},
        "remainder": {"store": coded["remainder"]},
        "muon": {"optimizer": "muon"},
        "control": {"control": True},
        "init": {"init": str(run)},
        "added exact store": {"store": coded["other"], "add_store": [str(coded["exact"])]},
        "parent on exact states": {"from_checkpoint": str(run), "steps": 6},
    }[case]
    drafter, unrestricted = with_and_without(**{"store": coded["low"]} | settings)
    assert torch.equal(drafter.fc.weight, unrestricted.fc.weight)


def test_an_extended_run_equals_one_that_was_planned_at_that_length(coded, tmp_path):
    settings = SMALL_DRAFTER | {"store": coded["low"], "lr_schedule": "wsd", "warmup": 0, "noise_start": 0}
    short = trained(out=tmp_path / "short", steps=5, **settings)
    extended = trained(out=tmp_path / "extended", from_checkpoint=f"{short}:4", steps=10, store=coded["low"])
    planned = trained(out=tmp_path / "planned", steps=10, **settings)
    assert torch.equal(api.load_drafter(extended).fc.weight, api.load_drafter(planned).fc.weight)


@pytest.mark.slow
def test_sharded_workers_restrict_as_one_does(coded, tmp_path):
    settings = SMALL_DRAFTER | {"store": coded["low"], "steps": 2, "rows_per_step": 2}
    alone = api.load_drafter(trained(out=tmp_path / "alone", **settings))
    sharded = api.load_drafter(trained(out=tmp_path / "sharded", workers=2, **settings))
    torch.testing.assert_close(sharded.fc.weight, alone.fc.weight, atol=1e-4, rtol=0)
