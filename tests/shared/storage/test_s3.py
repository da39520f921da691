import os
import shutil
import socket
import tempfile
import threading
import time
from pathlib import Path
from unittest import mock

import pytest

from dflash_extract.workers import shards
from dflash_shared import DFlashError
from dflash_shared.storage import lease
from dflash_shared.storage.location import Location
from support.helpers import SMALL_DRAFTER, extract, snapshot, train
from support.s3 import BUCKET, Server

pytestmark = pytest.mark.skipif(not shutil.which("weed"), reason="needs SeaweedFS, which .ci/run installs")


@pytest.fixture(scope="module", autouse=True)
def server():
    with tempfile.TemporaryDirectory() as folder:  # a short path, for its sockets
        server = Server(Path(folder))
        server.start()
        try:
            with mock.patch.dict(os.environ, server.environment):
                yield server
        finally:
            server.stop()


@pytest.fixture(scope="module")
def remote(server, store_flags):
    extract("run", store=f"{BUCKET}/a store", final_hidden=True, **store_flags)
    return f"{BUCKET}/a store"


def contents(path):
    location = Location(path)
    return {key: location.read(key) for key in location.keys() if key != ".lock"}  # noqa: SIM118


def test_a_remote_store_is_the_local_one_for_every_command(remote, store, run, tmp_path):
    assert contents(remote) == contents(store.path)
    assert extract.json("info", remote) == extract.json("info", store.path)
    train("run", store=remote, out=tmp_path / "r", steps=4, **SMALL_DRAFTER)
    assert snapshot(tmp_path / "r/checkpoints") == snapshot(run / "checkpoints")
    assert f'store = "{remote}"' in (tmp_path / "r/config.toml").read_text()
    assert train.json("eval", run, store=remote) == train.json("eval", run, store=store.path)
    extract("convert", remote, f"{BUCKET}/small", codec="int4")
    extract("convert", store.path, tmp_path / "small", codec="int4")
    assert contents(f"{BUCKET}/small") == contents(tmp_path / "small")


def test_configs_runs_and_exports_can_be_remote_too(store, run, tmp_path):
    Location(BUCKET).write("c.toml", b"steps = 4\ncheckpoint_every = 1")
    flags = {"config": f"{BUCKET}/c.toml", "store": store.path, "out": f"{BUCKET}/run"} | SMALL_DRAFTER
    train("run", **flags)
    last = contents(run / "checkpoints/step-0000004")
    assert contents(f"{BUCKET}/run/checkpoints/step-0000004") == last
    assert {key[:12] for key in contents(f"{BUCKET}/run/checkpoints")} == {"step-0000003", "step-0000004"}
    Location(f"{BUCKET}/run").write("checkpoints/step-0000004/model.safetensors", None)  # an upload cut short
    train("run", **flags)
    assert contents(f"{BUCKET}/run/checkpoints/step-0000004") == last
    assert f"{BUCKET}/run was made with --seed 0" in train.refusal("run", seed=1, **flags)

    train("export", f"{BUCKET}/run", out=f"{BUCKET}/drafter")
    train("export", run, out=tmp_path / "drafter")
    remote, local = contents(f"{BUCKET}/drafter"), contents(tmp_path / "drafter")
    assert remote.pop("README.md") and local.pop("README.md") and remote == local  # a card names its own place
    results = [train.json("eval", each, store=store.path) for each in (f"{BUCKET}/drafter", tmp_path / "drafter")]
    assert results[0] == results[1]
    assert "holds something else" in train.refusal("run", **flags | {"out": BUCKET})
    assert f"nothing at {BUCKET}/ru;" in train.refusal("eval", f"{BUCKET}/ru", store=store.path)


def test_data_and_answers_can_be_remote_too(target, data, tmp_path):
    for name in ("in/a.jsonl", "in/b.jsonl", "in/c.json"):
        Location(BUCKET).write(name, data.read_bytes())
    rows = [
        extract.json("preview", model=target, data=f"{BUCKET}/{each}") for each in ("in/a.jsonl", "in", "in/*.jsonl")
    ]
    assert [each["rows"] for each in rows] == [40, 120, 80]
    assert rows[1]["shown"][0]["place"] == f"{BUCKET}/in/a.jsonl line 1"
    flags = {"model": target, "data": data, "max_new_tokens": 2}
    for limit in (2, 5):
        extract("generate", out=f"{BUCKET}/answers.jsonl", limit=limit, **flags)
    assert "part of --data" in extract.refusal(
        "generate", **flags | {"data": f"{BUCKET}/in", "out": f"{BUCKET}/in/a.jsonl"}
    )
    assert "does not name a file" in extract.refusal("generate", out=BUCKET, **flags)
    extract("generate", out=tmp_path / "answers.jsonl", limit=5, **flags)
    assert Location(BUCKET).read("answers.jsonl") == (tmp_path / "answers.jsonl").read_bytes()


def test_damage_is_named_and_repaired(remote, store, store_flags, tmp_path):
    Location(remote).write("train/hidden/2/c/1/0", None)
    assert "hidden/2/c/1/0" in train.refusal("run", store=remote, out=tmp_path / "r", epochs=1, **SMALL_DRAFTER)
    assert [each["record"] for each in extract.problems(remote)] == ["train-000001"]
    extract("run", store=remote, final_hidden=True, **store_flags)
    assert contents(remote) == contents(store.path)


def test_cached_documents_are_not_fetched_again(remote, run, tmp_path):
    path = f"{BUCKET}/cached"
    extract("convert", remote, path)
    flags = {"store": path, "steps": 4, "cache_dir": tmp_path / "cache"} | SMALL_DRAFTER
    train("run", out=tmp_path / "first", **flags)
    Location(path).write("train/hidden/2/c/1/0", None)
    train("run", out=tmp_path / "second", **flags)
    assert snapshot(tmp_path / "second/checkpoints") == snapshot(run / "checkpoints")


def test_a_live_lease_keeps_a_second_writer_out_and_a_dead_one_is_taken_over(store_flags, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.3)
    location = Location(f"{BUCKET}/leased")
    with lease.store_lock(location):
        with (
            pytest.raises(DFlashError, match="another process is writing"),
            lease.store_lock(Location(str(location))),
        ):
            pass
        location.write("probe", None)
        Location(str(location)).write(".lock", b"a writer that took over, and then died")
        time.sleep(1)
        with pytest.raises(DFlashError, match="another process is writing"):
            (location / "appended/1").write("zarr.json", b"too late")
    extract("run", store=location, **store_flags)
    assert location.read(".lock") is None


def test_only_one_of_two_creates_wins():
    location = Location(f"{BUCKET}/race")
    assert [location.swap("record", content) for content in (b"one", b"two", b"one")] == [True, False, True]


def test_a_run_outlives_a_restart_of_the_server(server, store, store_flags, monkeypatch):
    compute, restart = shards.ShardMaker.compute, threading.Timer(1, server.start)

    def outage(self, split, shard):
        if (split, shard) == ("train", 2):
            server.stop()
            restart.start()
        return compute(self, split, shard)

    monkeypatch.setattr(shards.ShardMaker, "compute", outage)
    try:
        extract("run", store=f"{BUCKET}/restarted", final_hidden=True, **store_flags)
    finally:
        restart.join()
    assert contents(f"{BUCKET}/restarted") == contents(store.path)


def test_bad_addresses_and_keys(remote, store_flags, monkeypatch):
    assert "no store at s3://stores/absent" in extract.refusal("info", f"{BUCKET}/absent")
    assert "is not a store" in extract.refusal("run", store=BUCKET, **store_flags)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another dummy")
    assert "AWS_ settings" in extract.refusal("info", remote)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"http://127.0.0.1:{closed.getsockname()[1]}")
        assert "AWS_ settings" in extract.refusal("info", remote)
