"""`dflash-train pilot`, also where it is known which layers tell of the next tokens."""

import tomllib

import pytest
import tomli_w
import torch

from dflash_shared import open_store
from dflash_train.data.states import StateDecoder
from dflash_train.settings import TrainSettings
from dflash_train.sweep.pilot import ranked_layers
from support.helpers import SMALL_DRAFTER, extract, make_target, token_rows, train, write_rows


@pytest.fixture(scope="module")
def many_layers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pilot")
    model, data = (
        make_target(folder / "target", num_hidden_layers=12),
        write_rows(folder / "rows.jsonl", token_rows(200)),
    )
    extract("run", model=model, data=data, store=folder / "store", layers="0,1,2,4,5,7,8,10", val_fraction=0.1)
    return open_store(folder / "store")


@pytest.mark.slow
@pytest.mark.parametrize("telling", [1, 7])
def test_the_only_layer_that_tells_of_later_tokens_is_ranked_first(many_layers, telling, monkeypatch):
    _, head = many_layers.embedding_and_lm_head(torch.device("cpu"), torch.float32)
    noised = StateDecoder.noised

    def planted(self, documents, *arguments):
        states = noised(self, documents, *arguments)
        first_labels = torch.cat([document.tokens.roll(-2) for document in documents])  # of the block after each token
        rows = head.weight[first_labels]
        states[:, many_layers.layers.index(telling)] = rows / rows.std() * self._std[many_layers.layers.index(telling)]
        return states

    monkeypatch.setattr(StateDecoder, "noised", planted)
    shape = SMALL_DRAFTER | {"block_size": 2, "max_anchors": 128, "num_draft_layers": 1, "optimizer": "muon"}
    ranked = ranked_layers(
        many_layers, TrainSettings(store=many_layers.path, out="-", steps=400, loss="ce", lr=1e-2, **shape)
    )
    assert ranked[0] == telling
    assert len(set(ranked)) == 5


@pytest.mark.slow
def test_it_compares_its_choices_with_evenly_spaced_layers_and_repeats_no_work(many_layers, tmp_path):
    config = tmp_path / "drafter.toml"
    config.write_text(tomli_w.dumps(SMALL_DRAFTER | {"epochs": 3, "layers": [0]}))
    flags = {"store": many_layers.path, "out": tmp_path / "pilot", "config": config, "steps": 3, "seeds": 1}
    result = train.json("pilot", **flags)
    variants = tomllib.loads((tmp_path / "pilot/pilot.toml").read_text())["variants"]
    even, three, four, five = (set(changes["layers"]) for changes in variants.values())
    assert even == {1, 2, 5, 7, 8}  # the nearest to 1, 3, 5, 7 and 9
    assert three < four < five <= set(many_layers.layers) and (len(three), len(five)) == (3, 5)
    lengths = {row["variant"]: row for row in result["rows"] if row["measure"] == "acceptance length"}
    assert list(lengths) == list(variants) and lengths["best 3"]["difference"] is not None

    notes = train.notes("pilot", **flags)
    assert "0 of " in notes and f"best 3: --layers {','.join(map(str, sorted(three)))}" in notes
    assert "has other settings" in train.refusal("pilot", **flags | {"steps": 4})


def test_a_store_with_too_few_layers_is_refused(store, tmp_path):
    assert "has only 3 layers" in train.refusal("pilot", store=store.path, out=tmp_path / "pilot")
    assert not (tmp_path / "pilot").exists()
