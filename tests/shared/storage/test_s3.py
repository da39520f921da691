"""Every command against a real S3 server. One file holds all of these, because the server is slow to start."""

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
from support.helpers import SMALL_DRAFTER, extract, train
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
    keys = set(location.keys()) - {".lock"}
    assert keys, f"there is nothing at {path}"
    return {key: location.read(key) for key in keys}


def test_bad_addresses_are_refused(store_flags, monkeypatch):
    """This writes nothing, so it goes first and runs while the server is still warming up."""
    assert "no store at s3://stores/absent" in extract.refusal("info", f"{BUCKET}/absent")
    assert "is not a store" in extract.refusal("run", store=BUCKET, **store_flags)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"http://127.0.0.1:{closed.getsockname()[1]}")
        assert "AWS_ settings" in extract.refusal("info", f"{BUCKET}/absent")


def test_a_remote_store_is_the_local_one_for_every_command(remote, store, run, tmp_path):
    assert contents(remote) == contents(store.path)
    assert extract.json("info", remote) == extract.json("info", store.path)
    train("run", store=remote, out=tmp_path / "r", steps=4, **SMALL_DRAFTER)
    assert contents(tmp_path / "r/checkpoints") == contents(run / "checkpoints")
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
    kept_steps = {key.split("/")[0] for key in contents(f"{BUCKET}/run/checkpoints")}
    assert kept_steps == {"step-0000003", "step-0000004"}
    Location(f"{BUCKET}/run").delete("checkpoints/step-0000004/model.safetensors")  # an upload cut short
    train("run", **flags)
    assert contents(f"{BUCKET}/run/checkpoints/step-0000004") == last
    assert f"{BUCKET}/run was made with --seed 0" in train.refusal("run", seed=1, **flags)

    train("export", f"{BUCKET}/run", out=f"{BUCKET}/drafter")
    train("export", run, out=tmp_path / "drafter")
    remote_files = contents(f"{BUCKET}/drafter")
    local_files = contents(tmp_path / "drafter")
    assert remote_files.pop("README.md") and local_files.pop("README.md")  # a card names its own place
    assert remote_files == local_files
    remote_scores = train.json("eval", f"{BUCKET}/drafter", store=store.path)
    assert remote_scores == train.json("eval", tmp_path / "drafter", store=store.path)
    assert "holds something else" in train.refusal("run", **flags | {"out": BUCKET})
    assert f"nothing at {BUCKET}/ru;" in train.refusal("eval", f"{BUCKET}/ru", store=store.path)


def test_data_and_answers_can_be_remote_too(target, data, tmp_path):
    for name in ("in/a.jsonl", "in/b.jsonl", "in/c.json"):
        Location(BUCKET).write(name, data.read_bytes())
    for address, rows in (("in/a.jsonl", 40), ("in", 120), ("in/*.jsonl", 80)):
        preview = extract.json("preview", model=target, data=f"{BUCKET}/{address}")
        assert preview["rows"] == rows
        assert preview["shown"][0]["place"] == f"{BUCKET}/in/a.jsonl line 1"
    flags = {"model": target, "data": data, "max_new_tokens": 2}
    for limit in (2, 5):
        extract("generate", out=f"{BUCKET}/answers.jsonl", limit=limit, **flags)
    out_within_data = flags | {"data": f"{BUCKET}/in", "out": f"{BUCKET}/in/a.jsonl"}
    assert "part of --data" in extract.refusal("generate", **out_within_data)
    assert "does not name a file" in extract.refusal("generate", out=BUCKET, **flags)
    extract("generate", out=tmp_path / "answers.jsonl", limit=5, **flags)
    assert Location(BUCKET).read("answers.jsonl") == (tmp_path / "answers.jsonl").read_bytes()


def test_damage_is_named_and_repaired(remote, store, store_flags, tmp_path):
    Location(remote).delete("train/hidden/2/c/1/0")
    assert "hidden/2/c/1/0" in train.refusal("run", store=remote, out=tmp_path / "r", epochs=1, **SMALL_DRAFTER)
    assert [problem["record"] for problem in extract.problems(remote)] == ["train-000001"]
    extract("run", store=remote, final_hidden=True, **store_flags)
    assert contents(remote) == contents(store.path)


def test_cached_documents_are_not_fetched_again(remote, run, tmp_path):
    path = f"{BUCKET}/cached"
    extract("convert", remote, path)
    flags = {"store": path, "steps": 4} | SMALL_DRAFTER
    train("run", out=tmp_path / "first", cache_dir=tmp_path / "cache", **flags)
    Location(path).delete("train/hidden/2/c/1/0")
    train("run", out=tmp_path / "second", cache_dir=tmp_path / "cache", **flags)
    assert contents(tmp_path / "second/checkpoints") == contents(run / "checkpoints")
    assert "hidden/2/c/1/0" in train.refusal("run", out=tmp_path / "uncached", **flags)  # so these steps do need it


def test_a_live_lease_keeps_a_second_writer_out(monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.3)
    holder = Location(f"{BUCKET}/held")
    newcomer = Location(f"{BUCKET}/held")
    with lease.store_lock(holder):
        with pytest.raises(DFlashError, match="another process is writing"), lease.store_lock(newcomer):
            pass
        holder.write("probe", b"still mine")
    assert newcomer.read("probe") == b"still mine"


def test_a_writer_that_has_lost_its_lease_writes_nothing(monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.1)
    holder = Location(f"{BUCKET}/lost")
    with lease.store_lock(holder):
        Location(f"{BUCKET}/lost").write(".lock", b"a writer that took over")
        time.sleep(3 * lease.RENEW_SECONDS)  # until a renewal is overdue
        with pytest.raises(DFlashError, match="another process is writing"):
            (holder / "appended/1").write("zarr.json", b"too late")
    assert holder.keys() == [".lock"]
    assert holder.read(".lock") == b"a writer that took over"


def test_a_dead_writers_lease_is_taken_over_and_then_released(store_flags, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.1)
    location = Location(f"{BUCKET}/abandoned")
    location.write(".lock", b"a writer that died")
    extract("run", store=location, **store_flags)
    assert location.read(".lock") is None


def test_only_one_of_two_creates_wins():
    location = Location(f"{BUCKET}/race")
    assert [location.compare_and_swap("record", content) for content in (b"one", b"two", b"one")] == [True, False, True]


def test_a_run_outlives_a_restart_of_the_server(server, store, store_flags, monkeypatch):
    compute = shards.ShardMaker.compute
    restart = threading.Timer(1, server.start_gateway)

    def outage(self, split, shard):
        if (split, shard) == ("train", 2):
            server.stop_gateway()
            restart.start()
        return compute(self, split, shard)

    monkeypatch.setattr(shards.ShardMaker, "compute", outage)
    try:
        extract("run", store=f"{BUCKET}/restarted", final_hidden=True, **store_flags)
    finally:
        restart.join()  # this raises if there was no outage
    assert contents(f"{BUCKET}/restarted") == contents(store.path)


def test_a_wrong_key_is_refused(remote, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another dummy")
    assert "AWS_ settings" in extract.refusal("info", remote)
