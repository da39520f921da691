"""A store from a stranger, whose checksums all match."""

import json
import os
import shutil

import numpy as np
import pytest
import torch
import xxhash
from numcodecs import Blosc
from numcodecs.checksum32 import CRC32C

from dflash_extract.commands.info import describe
from dflash_extract.commands.verify import verify
from dflash_extract.settings import VerifySettings
from dflash_shared import DFlashError, open_store
from dflash_shared.storage.lease import sole_writer
from support import forgery
from support.forgery import edit_array, edit_json, edit_record, forge, read_everything, restamp, survives
from support.helpers import extract


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return forgery.originals(tmp_path_factory.mktemp("originals"))


@pytest.fixture
def copy(originals, tmp_path):
    return shutil.copytree(originals[-1], tmp_path / "store")


def refusal(path):
    with pytest.raises(DFlashError) as raised:
        read_everything(path)
    return str(raised.value)


def test_an_edit_that_changes_nothing_leaves_a_store_intact(copy):
    edit_json(copy, "zarr.json", lambda manifest: None)
    edit_array(copy, "train/documents", np.copy)
    edit_array(copy, "train/tokens", lambda values: None)
    assert "is intact" in extract("verify", copy) and survives(lambda: read_everything(copy))


@pytest.mark.parametrize("seed", range(30))
def test_a_forged_store_is_read_or_refused(originals, tmp_path, seed):
    path = str(tmp_path / "store")
    print(forge(originals[seed % len(originals)], tmp_path / "store", seed))
    is_read = survives(lambda: read_everything(path))
    assert survives(lambda: describe(path)) or not is_read
    survives(lambda: verify(path, VerifySettings()))


@pytest.mark.parametrize("key", ["target/../../secret", "../secret", "{folder}/secret"])
def test_a_record_cannot_name_a_file_outside(copy, tmp_path, key):
    (tmp_path / "secret").write_bytes(b"secret")
    stamp = {key.format(folder=tmp_path): [6, xxhash.xxh3_64_hexdigest(b"secret")]}
    edit_record(copy / "commits/plan.json", lambda body: body["files"].update(stamp))
    assert [problem["files"] for problem in extract.problems(copy)] == [[f"{copy}/commits/plan.json"]]
    assert "plan.json is missing or damaged" in extract.refusal("convert", copy, tmp_path / "out/copy")
    assert not (tmp_path / "out").exists()


def test_a_lock_that_is_a_link_empties_nothing(copy, tmp_path):
    (tmp_path / "own").write_text("kept")
    (copy / ".lock").unlink(missing_ok=True)
    (copy / ".lock").symlink_to(tmp_path / "own")
    with pytest.raises(DFlashError, match="symbolic link"), sole_writer(copy):
        pass
    assert (tmp_path / "own").read_text() == "kept"


@pytest.mark.parametrize("key", ["zarr.json", "commits/plan.json", "train/documents/c/0/0"])
@pytest.mark.parametrize("kind", ["pipe", "device", "huge"])
def test_a_file_without_an_end_is_not_read(copy, key, kind):
    (copy / key).unlink()
    if kind == "pipe":
        os.mkfifo(copy / key)
    elif kind == "device":
        (copy / key).symlink_to("/dev/zero")
    else:
        (copy / key).touch()
        os.truncate(copy / key, 1 << 42)
    assert f"{key} is {'too large' if kind == 'huge' else 'missing'}" in refusal(copy)


def test_links_among_the_records_are_not_walked(copy):
    (copy / "commits/complete.json").unlink()
    for name in "ab":
        (copy / "commits" / name).symlink_to(".")
    facts = extract.json("info", copy)
    assert facts["committed_shards"] == facts["shards"]


def test_shards_may_be_linked_to_other_disks(copy, originals, tmp_path):
    (copy / "train/hidden").rename(tmp_path / "disk")
    (copy / "train/hidden").symlink_to(tmp_path / "disk")
    assert "is intact" in extract("verify", copy)
    assert torch.equal(open_store(copy)[0].hidden, open_store(originals[-1])[0].hidden)


def test_a_cycle_of_parents_is_refused(copy):
    def change(documents):
        child = documents[:, 7].argmax()
        documents[child, 8] = child

    edit_array(copy, "train/documents", change)
    assert "train/documents is missing or damaged" in refusal(copy)


def test_format_1_cannot_claim_shared_prefixes(copy):
    edit_json(copy, "zarr.json", lambda manifest: manifest.update(format_version=1))  # whose answers would need theirs
    assert "train/documents is missing or damaged" in refusal(copy)


@pytest.mark.parametrize("array", ["train/tokens", "train/teacher_ids"])
@pytest.mark.parametrize("token", [-1, 264])
def test_a_token_outside_the_vocabulary_is_refused(copy, array, token):
    edit_array(copy, array, lambda values: values.fill(token))
    assert f"{array}/c/" in refusal(copy)


@pytest.mark.parametrize(("table", "shape"), [("levels", (256, 4096)), ("scale", (2, 1))])
def test_a_codec_table_of_another_shape_is_refused(copy, table, shape):
    edit_array(copy, f"codec/{table}", lambda values: np.resize(values, shape))
    assert f"{copy}/codec" in refusal(copy)


def test_a_table_that_is_a_zip_bomb_is_refused_before_it_is_decoded(copy):
    rows, files = 1 << 20, 64  # 16 MB each
    chunk = bytes(CRC32C(location="end").encode(Blosc("zstd").encode(np.zeros((rows, 2), np.int64))))
    for number in range(files):
        (copy / f"train/keys/c/{number}").mkdir(exist_ok=True)
        (copy / f"train/keys/c/{number}/0").write_bytes(chunk)
    keys = {f"train/keys/c/{number}/0": [] for number in range(files)}
    edit_record(copy / "commits/plan.json", lambda body: body["files"].update(keys))
    node = json.loads((copy / "train/keys/zarr.json").read_text())
    node["shape"], node["chunk_grid"]["configuration"]["chunk_shape"] = [rows * files, 2], [rows, 2]
    (copy / "train/keys/zarr.json").write_text(json.dumps(node))
    restamp(copy)
    assert "train/keys/zarr.json is missing or damaged" in refusal(copy)


@pytest.mark.parametrize(
    "change",
    [{"width": 2**40}, {"intermediate_size": 2**20}, {"model": "a\n```\n<script>"}, {"spare_token_ids": [264]}],
    ids=lambda change: next(iter(change)),
)
def test_a_target_that_cannot_be_is_refused(copy, change):
    edit_json(copy, "zarr.json", lambda manifest: manifest["target"].update(change))
    assert "is not a store's manifest" in refusal(copy)
