"""Hub ids, through the real `datasets` and Hub clients, from a stand-in for the Hub on loopback."""

import hashlib
import io
import json
import os
import subprocess
import sys
from urllib.parse import parse_qs, unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq

from support.helpers import ROOT
from support.mocks import serving

COMMIT = "a" * 40
CARD = """---
configs:
- config_name: short
  default: true
  data_files: [{split: train, path: "short/train-*"}, {split: test, path: "short/test-*"}]
- config_name: long
  data_files: [{split: train, path: "long/*"}]
---
"""
READER = """
import json
from dflash_extract.inputs.files import read_rows
from dflash_extract.inputs.sources import data_files
from dflash_extract.settings import DataSettings
from dflash_shared import DFlashError

for config, split in [("", None), ("", "test"), (":long", None), (":odd", None)]:
    settings = DataSettings(model="unused", data=["us/chats" + config], data_split=split)
    try:
        with data_files(settings) as files:
            print(json.dumps([(row.place, row.fields()["text"]) for row in read_rows(files, settings)]))
    except DFlashError as error:
        print(json.dumps(str(error)))
"""


def parquet(text):
    sink = io.BytesIO()
    pq.write_table(pa.table({"text": [text]}), sink)
    return sink.getvalue()


FILES = {"README.md": CARD.encode()} | {
    f"{name}.parquet": parquet(name) for name in ("short/train-0", "short/train-1", "short/test-0", "long/all")
}


def entry(path):
    if path not in FILES:
        return {"type": "directory", "path": path, "oid": COMMIT}
    return {"type": "file", "path": path, "size": len(FILES[path]), "oid": hashlib.sha1(FILES[path]).hexdigest()}


def hub(method, target, body, headers):
    url, paths = urlsplit(target), {*FILES, "short", "long"}
    path = unquote(url.path)
    if path.startswith("/datasets/us/chats/resolve/") and (name := path.split("/", 6)[6]) in FILES:
        first, _, last = headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
        content = FILES[name][int(first) : int(last) + 1 if last else None]
        return 206 if "Range" in headers else 200, content, {"X-Repo-Commit": COMMIT, "ETag": entry(name)["oid"]}
    if path.startswith("/api/datasets/us/chats/tree/"):
        folder, deep = "".join(path.split("/", 7)[7:]), "recursive=true" in url.query.lower()
        below = [each for each in sorted(paths) if each.startswith(f"{folder}/".lstrip("/"))]
        if below:
            return 200, [entry(each) for each in below if deep or each.rpartition("/")[0] == folder]
    elif path.startswith("/api/datasets/us/chats/paths-info/"):
        return 200, [entry(each) for each in parse_qs(body.decode())["paths"] if each in paths]
    elif path.startswith("/api/datasets/us/chats"):
        return 200, {"id": "us/chats", "sha": COMMIT, "siblings": [{"rfilename": each} for each in FILES]}
    return 404, {}, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT}


def test_a_hub_id_with_its_config_and_split(tmp_path):
    with serving(hub) as url:
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment |= {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path), "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
        done = subprocess.run([sys.executable, "-c", READER], env=environment, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    train, test, long, error = map(json.loads, done.stdout.splitlines())
    assert train == [[f"us/chats/short/train-{n}.parquet row 1", f"short/train-{n}"] for n in (0, 1)]
    assert (test[0][1], long[0][1]) == ("short/test-0", "long/all")
    assert "odd" in error and "long" in error
