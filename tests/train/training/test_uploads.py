"""A run on a real S3 server, through outages and kills."""

import os
import shutil
import signal
import tempfile
import threading
from functools import partial
from pathlib import Path
from unittest import mock

import pytest

from dflash_shared.storage import lease
from dflash_shared.storage.location import Location
from dflash_shared.storage.s3_mirror import for_reading, for_writing
from dflash_train.run import checkpoints
from dflash_train.training.saving import Saver
from support.faults import train_until_killed_in_validation
from support.helpers import SMALL_DRAFTER, arguments, results, snapshot, train
from support.processes import exit_status, training_command
from support.s3 import BUCKET, DROP, FaultyProxy, Server

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("weed"), reason="needs SeaweedFS's `weed`"),
    pytest.mark.usefixtures("no_estimate"),
]
TIMEOUT = 120  # seconds after which a test gives up


@pytest.fixture(scope="module")
def server():
    with tempfile.TemporaryDirectory() as folder:  # a short path, for its sockets
        server = Server(Path(folder))
        server.start()
        try:
            yield server
        finally:
            server.stop()


@pytest.fixture
def proxy(server, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.2)
    with FaultyProxy(server) as proxy, mock.patch.dict(os.environ, proxy.environment):
        yield proxy


@pytest.fixture(scope="module")
def flags(store):
    records = {"checkpoint_every": 2, "log_every": 3, "eval_every": 5, "eval_documents": 2}
    return SMALL_DRAFTER | {"store": store.path, "steps": 16, "device": "cpu"} | records


@pytest.fixture(scope="module")
def expected(flags, tmp_path_factory):
    run = tmp_path_factory.mktemp("whole")
    train("run", out=run, **flags)
    return results(run)


def results_on_s3(address):
    with for_reading(address, ["run.json"]) as folder:
        return results(folder)


def test_training_continues_through_an_outage_in_bounded_room_and_its_end_waits(proxy, flags, expected, monkeypatch):
    real_save = Saver.save
    copies_on_disk = []

    def save(saver, step, fields):
        proxy.is_down = step < flags["steps"]  # from the first checkpoint, and so a wait for S3 would never end
        saver.wait()
        copies_on_disk.append(len(list(saver._run.glob("checkpoints/*/model.safetensors"))))
        real_save(saver, step, fields)

    monkeypatch.setattr(Saver, "save", save)
    train("run", out=f"{BUCKET}/outage", **flags)
    assert proxy.faults[DROP]
    assert 2 <= max(copies_on_disk) <= 4  # the two that are kept, the best, and one saved for a validation
    assert results_on_s3(f"{BUCKET}/outage") == expected


@pytest.mark.parametrize("name", ["config.toml", "record.json", "model.safetensors"])
def test_a_kill_during_the_first_uploads_blocks_no_resume(proxy, flags, expected, name):
    out = f"{BUCKET}/killed-at-{name}"
    has_reached_it = threading.Event()

    def refuse_that_file(request):
        if request.method == "PUT" and request.path.partition("?")[0].endswith(f"/{name}"):
            has_reached_it.set()
            return DROP
        return None

    proxy.fault_for = refuse_that_file
    with training_command(arguments("run", out=out, **flags)):
        assert has_reached_it.wait(TIMEOUT)
    proxy.fault_for = lambda request: None
    assert not any(key.endswith("model.safetensors") for key in Location(out).keys())  # noqa: SIM118
    Location(out).delete(".lock")  # to spare the next command its wait
    train("run", out=out, **flags)
    assert results_on_s3(out) == expected


def test_a_repeated_command_gets_its_checkpoint_to_s3_before_it_risks_a_validation(proxy, flags, expected):
    out = f"{BUCKET}/validation"
    for _ in range(2):
        assert exit_status(partial(train_until_killed_in_validation, flags | {"out": out}, 5)) == -signal.SIGKILL
        Location(out).delete(".lock")  # to spare the next command its wait
    with for_reading(out, ["run.json"]) as folder:
        assert checkpoints.latest_intact(folder, weights_only=False) == 5
    train("run", out=out, **flags)
    assert results_on_s3(out) == expected


def test_an_upload_sends_only_what_is_new_and_finishes_a_checkpoint_that_is_pruned_meanwhile(proxy, run):
    out = f"{BUCKET}/pruned"
    with for_writing(out, ["run.json"]) as (folder, publish):
        shutil.copytree(run, folder)
        for step in (5, 6):
            shutil.copytree(checkpoints.folder_of(folder, 4), checkpoints.folder_of(folder, step))
        (checkpoints.folder_of(folder, 6) / "scores.json").unlink()
        publish(checkpoints.MODEL, threading.Lock())

        checkpoints.write_scores(folder, 6, {"val_documents": 2})
        shutil.copytree(checkpoints.folder_of(folder, 4), checkpoints.folder_of(folder, 7))
        checkpoints.remove(folder, 5)
        (folder / "metrics.jsonl").write_text("")
        expected = {name: digest for name, digest in snapshot(folder).items() if name != ".lock"}
        changes = []

        def prune_at_the_first(request):
            name = request.path.partition("?")[0].partition("/pruned/")[2].removeprefix("checkpoints/step-000000")
            if request.method in ("PUT", "DELETE") and name != ".lock":
                if not changes:
                    checkpoints.remove(folder, 7)
                changes.append(f"{request.method} {name}")

        proxy.fault_for = prune_at_the_first
        publish(checkpoints.MODEL, threading.Lock())
    assert changes[0] == "PUT metrics.jsonl"
    assert changes[5:7] == ["PUT 7/model.safetensors", "DELETE 5/model.safetensors"]
    assert len(changes) == 10
    with for_reading(out, ["run.json"]) as folder:
        assert snapshot(folder) == expected


def test_a_refused_upload_fails_the_run(proxy, flags):
    proxy.fault_for = lambda request: (403, "AccessDenied") if "/checkpoints/" in request.path else None
    assert "cannot write" in train.refusal("run", out=f"{BUCKET}/refused", **flags)
