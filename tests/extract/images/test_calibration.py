"""A codec holds for text and for images, whichever of them a store mostly has."""

import random
import string

import pytest
import torch
from safetensors.torch import load_file, save_file

from dflash_shared import open_store
from support.helpers import extract, write_rows
from support.pictures import make_vision_target, picture, row

IMAGE_TOKEN = 6


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    """A target whose image states are some 30 times as long as its text's."""
    model = make_vision_target(tmp_path_factory.mktemp("loud"), "qwen3_5")
    weights = load_file(model / "model.safetensors")
    weights["model.visual.merger.linear_fc2.weight"] *= 100
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    return {"model": model, "val_fraction": 0, "layers": "0,1,2,3"}


def rows(text, pictures, seed=0):
    rng = random.Random(seed)
    turns = [["".join(rng.choices(string.ascii_letters, k=20)) for _ in range(2)] for _ in range(text + pictures)]
    listed = [row([picture(n, (64, 64)), q] if n < pictures else q, a) for n, (q, a) in enumerate(turns)]
    return listed[pictures:][:5] + listed[:pictures] + listed[pictures:][5:]


def test_the_statistics_count_a_fifth_of_images_however_many_and_some_however_few(flags, tmp_path):
    def image_share(name, listed):
        """The mean lies between that of the text and that of the images."""
        extract(
            "run", data=write_rows(tmp_path / f"{name}.jsonl", listed), store=tmp_path / name, codec="bf16", **flags
        )
        store = open_store(tmp_path / name)
        hidden = torch.cat([each.hidden[1:, 0] for each in store.documents()])
        is_image = torch.cat([each.tokens[1:] for each in store.documents()]) == IMAGE_TOKEN
        text, image = hidden[~is_image].mean(0), hidden[is_image].mean(0)
        assert hidden[is_image].norm(dim=1).median() > 10 * hidden[~is_image].norm(dim=1).median()
        return float((store.mean_and_std([0])[0][0] - text) @ (image - text) / (image - text).square().sum())

    assert image_share("many", rows(0, 8)) == pytest.approx(0.2, abs=0.03)
    assert 0.05 < image_share("few", rows(200, 1)) < 0.23


def test_images_that_are_appended_to_text_get_tables_of_their_own(flags, tmp_path):
    flags = flags | {"store": tmp_path / "s", "bits": 2}
    extract("run", data=write_rows(tmp_path / "text.jsonl", rows(60, 0)), **flags)
    data = write_rows(tmp_path / "pictures.jsonl", rows(0, 40, seed=1))
    assert "codec tables of its own" in extract.notes("run", data=data, append=True, **flags)
