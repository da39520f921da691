"""What `--like` and `eval` make of another trainer's config."""

import json
import shutil

import pytest

from support.helpers import extract, train


@pytest.fixture(scope="module")
def exported(run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported") / "drafter"
    train("export", run, out=folder)
    return folder


def changed(exported, tmp_path, **changes):
    folder = shutil.copytree(exported, tmp_path / "drafter")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


@pytest.mark.parametrize(
    ("layers", "cause", "fix"),
    [
        ([0, 2, 5], "the target's last layer, 5", "extract with --layers 0,2 for a new one"),
        ([0, 2, 6], "the target has only 0 to 5", "use the drafter's own target"),
    ],
)
def test_a_layer_that_no_store_holds_is_named_with_its_fix(layers, cause, fix, exported, store, store_flags, tmp_path):
    drafter = changed(exported, tmp_path, dflash_config={"mask_token_id": 3, "target_layer_ids": layers})
    for error in (
        extract.refusal("run", store=tmp_path / "s", like=drafter, **store_flags),
        train.refusal("eval", drafter, store=store.path),
    ):
        assert cause in error and fix in error


@pytest.mark.parametrize("key", ["rope_type", "type"])
def test_rope_scaling_counts_beside_rope_parameters(key, exported, store, tmp_path):
    drafter = changed(exported, tmp_path, rope_scaling={key: "linear", "factor": 4.0})
    assert "rope_type 'linear'" in train.refusal("eval", drafter, store=store.path)
