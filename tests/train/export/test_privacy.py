"""An export is made to be uploaded, so no byte of it names the data or this machine's paths."""

import json
import re
import shutil
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from dflash_train.export.export import choose_tokens
from dflash_train.run.folder import run_at
from dflash_train.weights.published import DESCRIBES_DATA_KEY
from support.helpers import SMALL_DRAFTER, extract, token_rows, train, write_rows

pytestmark = pytest.mark.usefixtures("no_estimate")
SERVABLE = SMALL_DRAFTER | {"head_dim": 32, "steps": 1}


def secrets_in(export):
    content = b"".join(file.read_bytes() for file in export.iterdir())
    return {name.decode() for name in re.findall(rb"secret-\w+", content)}


@pytest.fixture(scope="module")
def home(target, tmp_path_factory):
    """A run that went through --init, --mix and --from-checkpoint, where every name begins with `secret-`."""
    home = tmp_path_factory.mktemp("secret-home")
    model = shutil.copytree(target, home / "secret-model")
    users = ["secret-ann", "/secret-folder/secret-bob"]
    rows = [row | {"user": users[n % 2]} for n, row in enumerate(token_rows(20))]
    others = [row | {"user": "secret-excluded"} for row in token_rows(6, seed=1)]
    data = [
        "--data",
        write_rows(home / "secret-file.jsonl", rows),
        "--data",
        write_rows(home / "secret-x.jsonl", others),
    ]
    extract("run", *data, model=model, store=home / "secret-store", source_column="user")
    flags = {"store": home / "secret-store", "mix": "secret-excluded=0"}
    train("run", out=home / "secret-first", **flags, **SERVABLE)
    train("export", home / "secret-first", out=home / "secret-named", describe_data=True)
    train("run", out=home / "secret-second", init=home / "secret-named", steps=1, **flags)
    train("run", out=home / "run", from_checkpoint=home / "secret-second", steps=2, **flags)
    return home


@pytest.mark.parametrize(
    "flags", [{}, {"format": "transformers"}, {"engine": "llama.cpp", "draft_vocab": 16}], ids=lambda flags: str(flags)
)
def test_only_describe_data_names_anything_and_only_what_was_trained_on(home, flags, tmp_path):
    train("export", home / "run", out=tmp_path / "secret-out", **flags)
    assert not secrets_in(tmp_path / "secret-out")
    assert train.json("eval", tmp_path / "secret-out", store=home / "secret-store", split="train", limit=2)[
        "trained_on"
    ]
    train("export", home / "run", out=tmp_path / "secret-named", describe_data=True, **flags)
    assert secrets_in(tmp_path / "secret-named") == {"secret-ann", "secret-bob", "secret-file"}


def test_an_excluded_source_is_not_named_even_if_an_earlier_stage_trained_on_it(home, tmp_path):
    flags = {"store": home / "secret-store"}
    train("run", out=tmp_path / "all", **flags, **SERVABLE)
    train("run", out=tmp_path / "run", from_checkpoint=tmp_path / "all", steps=2, mix="secret-excluded=0", **flags)
    train("export", tmp_path / "run", out=tmp_path / "out", describe_data=True)
    assert secrets_in(tmp_path / "out") == {"secret-ann", "secret-bob", "secret-file"}


@pytest.mark.parametrize("is_of_earlier_release", [False, True])
def test_exporting_again_does_not_keep_the_names(home, is_of_earlier_release, tmp_path):
    train("export", home / "run", out=tmp_path, describe_data=True)
    if is_of_earlier_release:
        config = json.loads((tmp_path / "config.json").read_text())
        del config[DESCRIBES_DATA_KEY]
        (tmp_path / "config.json").write_text(json.dumps(config))
    assert "pass --overwrite" in train.refusal("export", home / "run", out=tmp_path)
    train("export", home / "run", out=tmp_path, overwrite=True)
    assert not secrets_in(tmp_path)


@pytest.mark.slow
def test_a_draft_vocabulary_for_ten_thousand_sources_is_quick_and_warns_once(run, capsys):
    count, vocab_size = 10_000, 10**6  # a vector for each source would take 80 GB
    index = np.rec.fromarrays([np.arange(count), np.ones(count, int)], names="source,supervised").view(np.ndarray)
    store = SimpleNamespace(
        manifest=SimpleNamespace(sources=[SimpleNamespace(source_name=f"user{n}") for n in range(count)]),
        index=lambda split: index,
        tokens_and_mask=lambda split, number: (torch.tensor([10 + number]), torch.tensor([True])),
    )
    info = run_at(run)
    info.target.vocab_size = vocab_size
    began = time.process_time()
    assert len(choose_tokens(101, [store], info)) == 101
    assert time.process_time() - began < 20
    (warning,) = capsys.readouterr().err.splitlines()
    assert "9,899 more" in warning
