"""Stores on the Hub, read by the real client from a stand-in on loopback."""

import json
import os
import stat
import subprocess
import sys
import threading
import time

import huggingface_hub
import pytest
import torch

from dflash_shared import DFlashError, open_store
from dflash_shared.storage import retry
from support.helpers import SMALL_DRAFTER, extract, snapshot, train
from support.hub import StoreHub, commit_of, files_in

URL = "hf://datasets/us/states"
PINNED = f"{URL}@{commit_of('main')}"


@pytest.fixture
def hub(store, tmp_path):
    files = files_in(store.path) | {"README.md": b"A card", ".gitattributes": b""}
    with StoreHub("us/states", {"main": files}).running(tmp_path / "home") as hub:
        yield hub


def assert_same_documents(found, expected):
    for one, other in zip(found, expected, strict=True):
        for name in ("tokens", "loss_mask", "hidden", "teacher_ids", "teacher_logprobs", "final_hidden"):
            assert torch.equal(getattr(one, name), getattr(other, name))


def cached_shards(tmp_path):
    return list((tmp_path / "home/hub").glob("*/snapshots/*/train/hidden/*/c"))


def test_a_document_is_fetched_once_and_no_shard_is_kept(hub, store, tmp_path):
    remote = open_store(URL)
    assert remote.path == PINNED and not hub.requests["cdn"]
    assert_same_documents(remote[:1], store[:1])
    hub.requests.clear()
    assert_same_documents(remote[:1], store[:1])
    assert not hub.requests

    shards = store.index("train")["start"] // store.manifest.shard_rows
    neighbour = int((shards == shards[0]).nonzero()[0][1])
    assert_same_documents([remote[neighbour]], [store[neighbour]])
    assert set(hub.requests) == {"cdn"} and not cached_shards(tmp_path)


def test_an_expired_address_is_resolved_again(hub, store, capsys):
    remote = open_store(URL)
    remote.tokens_and_mask("train", 0)
    hub.signature += 1
    hub.requests.clear()
    assert torch.equal(remote.tokens_and_mask("train", 0)[0], store[0].tokens)
    assert hub.requests["resolver"] == 2 and "warning" not in capsys.readouterr().err


def test_a_private_store_whose_small_files_are_not_on_the_cdn(hub, store, monkeypatch):
    hub.token, hub.smallest_on_cdn = "hf_dummy", 2000
    assert "hf auth login" in extract.refusal("info", URL)
    monkeypatch.setenv("HF_TOKEN", "hf_dummy")
    assert_same_documents(open_store(URL)[:2], store[:2])  # the CDN refuses a request that has the token
    assert hub.requests["cdn"]


def test_a_store_stays_at_its_commit_and_shares_no_cached_document_with_another(hub, store):
    remote = open_store(URL)
    remote[0]
    broken = {key: content for key, content in hub.revisions["main"].items() if "/hidden/2/c/" not in key}
    hub.revisions["refs/pr/1"] = {f"sub/{key}": content for key, content in broken.items()}
    with pytest.raises(DFlashError, match=r"sub/train/hidden/2/c/\d+/0 is missing or damaged"):
        open_store(f"{URL}@refs/pr/1/sub")[0]
    hub.revisions = {commit_of("main"): hub.revisions["main"]}  # the branch is gone
    assert_same_documents(remote[1:2], store[1:2])


def test_bad_addresses_and_offline_mode_are_refused(hub, monkeypatch):
    assert "check the name" in extract.refusal("info", "hf://datasets/us/absent")
    assert "check the revision" in extract.refusal("verify", f"{URL}@absent")
    assert "there is no store at" in extract.refusal("info", f"{URL}/train/documents/c")
    assert "OWNER/NAME" in extract.refusal("info", "hf://us/states")
    hub.token, hub.is_gated = "hf_dummy", True
    assert "it is gated" in extract.refusal("info", URL)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert "unset HF_HUB_OFFLINE" in extract.refusal("info", URL)


def test_nothing_but_a_store_is_read_there_and_nothing_is_written(hub, store, store_flags, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    refusals = [
        extract.refusal("run", store=URL, **store_flags),
        extract.refusal("run", store="new", **store_flags | {"data": f"{URL}/chats.jsonl"}),
        extract.refusal("convert", store.path, PINNED),
        train.refusal("run", store=store.path, out=URL, steps=1, **SMALL_DRAFTER),
        train.refusal("run", store=store.path, out="new", config=f"{URL}/a.toml"),
        train.refusal("export", run, out=URL),
    ]
    assert all("hf:// is only for reading a store" in refusal for refusal in refusals), refusals
    assert not hub.requests and not os.listdir()


@pytest.mark.slow
def test_a_rate_limit_is_waited_out_and_is_not_taken_for_a_hang(hub):
    hub.limit = 0
    opening = threading.Thread(target=open_store, args=[URL])
    opening.start()
    while not hub.requests["429"]:
        time.sleep(0.01)
    hub.limit = 1000
    time.sleep(0.9)
    assert retry.is_waiting() and hub.requests == {"429": 1}
    opening.join()
    assert hub.requests["resolver"] and not retry.is_waiting()


@pytest.mark.slow
def test_a_store_on_the_hub_is_the_local_one_for_every_command(hub, store, run, tmp_path, usual_umask):
    hub.limit = 60
    train("run", store=URL, out=tmp_path / "r", steps=4, **SMALL_DRAFTER)
    assert snapshot(tmp_path / "r/checkpoints") == snapshot(run / "checkpoints") and hub.requests["429"]
    assert json.loads((tmp_path / "r/run.json").read_text())["store_paths"] == [PINNED]
    assert stat.S_IMODE((tmp_path / "r").stat().st_mode) == 0o700

    hub.limit = 10**6
    assert train.json("eval", run, store=URL) == train.json("eval", run, store=store.path)
    train("report", tmp_path / "r", run, out=tmp_path / "report")  # these two find the store by themselves
    train("export", tmp_path / "r", out=tmp_path / "drafter", draft_vocab=64, engine="llama.cpp")
    train("export", run, out=tmp_path / "expected", draft_vocab=64, engine="llama.cpp")
    assert snapshot(tmp_path / "drafter")["model.safetensors"] == snapshot(tmp_path / "expected")["model.safetensors"]
    assert "a remote store does not choose" in train.refusal("bench", store=URL, engine="vllm", out=tmp_path / "costs")

    assert extract.json("info", URL) == extract.json("info", store.path)
    assert "is intact" in extract("verify", URL)
    extract("convert", URL, tmp_path / "small", codec="int4")
    extract("convert", store.path, tmp_path / "local", codec="int4")
    assert snapshot(tmp_path / "small") == snapshot(tmp_path / "local") and not cached_shards(tmp_path)


@pytest.mark.slow
def test_two_ranks_and_a_sweep_train_from_the_hub(hub, store, tmp_path):
    flags = SMALL_DRAFTER | {"steps": 2, "rows_per_step": 2}
    for name, path in (("remote", URL), ("local", store.path)):
        train("run", store=path, out=tmp_path / name, workers=2, **flags)
    assert snapshot(tmp_path / "remote/checkpoints") == snapshot(tmp_path / "local/checkpoints")
    base = "".join(f"{name} = {json.dumps(value)}\n" for name, value in (flags | {"store": URL}).items())
    (tmp_path / "sweep.toml").write_text(f"seeds = [0]\n[base]\n{base}[grid]\nlr = [0.001]\n")
    train("sweep", tmp_path / "sweep.toml", out=tmp_path / "sweep")
    [info] = (tmp_path / "sweep").rglob("run.json")
    assert json.loads(info.read_text())["store_paths"] == [PINNED]


@pytest.mark.slow
def test_hf_upload_takes_a_store_and_hf_download_gives_it_back(hub, store):
    def hf(*words):
        command = [sys.executable, "-m", "huggingface_hub.cli.hf", *map(str, words), "--repo-type", "dataset"]
        done = subprocess.run(command, env=os.environ | {"HF_HUB_DISABLE_XET": "1"}, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    hub.revisions["main"] = {}
    hf("upload", "us/states", store.path)
    assert hub.revisions["main"] == files_in(store.path) and ".lock" in hub.revisions["main"]

    hub.revisions["main"] |= {"README.md": b"A card", ".gitattributes": b""}
    hf("download", "us/states")
    folder = f"{os.environ['HF_HOME']}/hub/datasets--us--states/snapshots/{commit_of('main')}"
    assert os.path.islink(f"{folder}/zarr.json") and "is intact" in extract("verify", folder)
    assert_same_documents(open_store(folder).documents(), store.documents())
