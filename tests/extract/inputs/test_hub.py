"""Hub ids, through the real `datasets` and Hub clients, from a stand-in for the Hub on loopback."""

import hashlib
import json

import pytest

from dflash_shared import open_store
from support.helpers import extract
from support.hub import HubDataset, commit_of, parquet

CARD = b"""---
configs:
- config_name: short
  default: true
  data_files: [{split: train, path: "short/train-*"}, {split: test, path: "short/test-*"}]
- config_name: long
  data_files: [{split: train, path: "long/*"}]
---
"""
PROGRAM = """
import json, sys
from dflash_extract.inputs.files import read_records
from dflash_extract.inputs.sources import data_files
from dflash_extract.settings import DataSettings
from dflash_shared import DFlashError

def read(entry, split):
    settings = DataSettings(model="unused", data=[entry], data_split=split)
    try:
        with data_files(settings) as files:
            rows = [(row.place, row.fields()["text"]) for row in read_records(files, settings)]
            return {"rows": rows, "commits": [file.commit for file in files], "sha256": files[0].sha256}
    except DFlashError as error:
        return str(error)

print(json.dumps({name: read(*asked) for name, asked in json.loads(sys.argv[1]).items()}))
"""
ASKED = {
    "default": ("us/chats", None),
    "test": ("us/chats", "test"),
    "long": ("us/chats:long", None),
    "no config": ("us/chats:odd", None),
    "converted": ("us/chats@refs/convert/parquet", None),
    "pull request": ("us/chats@refs/pr/7:short:test", None),
    "branch": ("us/chats@team/v1.0+fix", None),
    "no revision": ("us/chats@refs/pr/8", None),
}


def files(*names):
    return {f"{name}.parquet": parquet(text=[name]) for name in names}


REVISIONS = {
    "main": {"README.md": CARD} | files("short/train-0", "short/train-1", "short/test-0", "long/all"),
    "refs/convert/parquet": files("default/train/0000"),
    "refs/pr/7": {"README.md": CARD} | files("short/train-0", "short/test-7", "long/all"),
    "team/v1.0+fix": files("by@home/fixed"),
}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    cache = tmp_path_factory.mktemp("hub")
    return json.loads(HubDataset("us/chats", REVISIONS).output_of(PROGRAM, cache, json.dumps(ASKED)))


def test_a_hub_id_with_its_config_and_split(read):
    assert read["default"]["rows"] == [[f"us/chats/short/train-{n}.parquet row 1", f"short/train-{n}"] for n in (0, 1)]
    assert read["default"]["commits"] == [commit_of("main")] * 2
    assert (read["test"]["rows"][0][1], read["long"]["rows"][0][1]) == ("short/test-0", "long/all")
    assert "odd" in read["no config"] and "long" in read["no config"]


@pytest.mark.parametrize(
    ("name", "revision", "file"),
    [
        ("converted", "refs/convert/parquet", "default/train/0000"),
        ("pull request", "refs/pr/7", "short/test-7"),
        ("branch", "team/v1.0+fix", "by@home/fixed"),
    ],
)
def test_a_revision_may_have_slashes(read, name, revision, file):
    assert read[name]["rows"] == [[f"us/chats/{file}.parquet row 1", file]]
    assert read[name]["commits"] == [commit_of(revision)]


def test_a_missing_revision_is_named(read):
    assert "refs/pr/8" in read["no revision"]


def test_a_file_keeps_the_hash_by_which_released_stores_know_it(read):
    address = f"hf://datasets/us/chats@{commit_of('main')}/long/all.parquet"
    assert read["long"]["sha256"] == hashlib.sha256(address.encode()).hexdigest()


EXTRACTION = """
import json, sys
from pathlib import Path
from unittest import mock
from dflash_extract.inputs import sources
from support.helpers import extract

target, folder = map(Path, sys.argv[1:])
flags = {"model": target, "data": "us/chats:long"}
facts = extract.json("run", store=folder / "new", **flags)

# A release knew no commit. Its store must resume, and get its own manifest back in a repair.
data_file = sources.DataFile
with mock.patch.object(sources, "DataFile", lambda name, place, commit: data_file(name, place)):
    extract("run", store=folder / "released", **flags)
(folder / "released/zarr.json").rename(folder / "manifest.json")
extract("run", store=folder / "released", **flags)
print(json.dumps(facts))
"""


@pytest.mark.slow
def test_a_store_names_the_commit_and_one_that_does_not_still_resumes(target, tmp_path):
    facts = json.loads(HubDataset("us/chats", REVISIONS).output_of(EXTRACTION, tmp_path / "cache", target, tmp_path))
    assert facts["datasets"] == {"us/chats": [commit_of("main")]}
    assert commit_of("main") in extract("info", tmp_path / "new")
    (source,) = open_store(tmp_path / "new").manifest.sources
    assert (source.file, source.commit) == ("us/chats/long/all.parquet", commit_of("main"))

    repaired = (tmp_path / "released/zarr.json").read_bytes()
    assert repaired == (tmp_path / "manifest.json").read_bytes() and b'"commit": null' in repaired
    assert extract.json("info", tmp_path / "released")["id"] == facts["id"]
