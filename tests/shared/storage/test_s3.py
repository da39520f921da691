"""Every command against a real S3 server. One file holds all of these, because the server is slow to start."""

import math
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import tenacity
import torch

from dflash_extract.write import shards
from dflash_shared import DFlashError, open_store
from dflash_shared.errors import AccessError
from dflash_shared.storage import lease, retry, s3
from dflash_shared.storage.location import Location
from dflash_shared.storage.s3_mirror import for_reading, for_writing
from dflash_shared.store import part
from support.helpers import SMALL_DRAFTER, extract, token_rows, train, write_rows
from support.pictures import Reference, assert_own_states, make_vision_target, picture, row
from support.s3 import BUCKET, CUT_ANSWER, DROP, LOSE_ANSWER, SLOW_DOWN, FaultyProxy, Server

pytestmark = [
    pytest.mark.slow,  # the server takes no data for its first 15 seconds
    pytest.mark.skipif(not shutil.which("weed"), reason="needs SeaweedFS, which .ci/run installs"),
]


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


@pytest.fixture
def proxy(server, monkeypatch):
    """Requests go through it, and the pauses between their attempts are short."""
    monkeypatch.setattr(retry, "FIRST_PAUSE_SECONDS", 0.001)
    monkeypatch.setattr(retry, "LONGEST_PAUSE_SECONDS", 0.01)
    with FaultyProxy(server) as proxy, mock.patch.dict(os.environ, proxy.environment):
        os.environ.pop(s3.ANSWERED, None)
        yield proxy


def wait_until(condition):
    while not condition():
        time.sleep(0.01)


def first_states(path):
    return open_store(path).read("train", 0, [2]).hidden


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


def test_images_pass_through_a_remote_store_and_leave_no_pixels(remote, tmp_path):
    model, rows = (
        make_vision_target(tmp_path / "m", "qwen3_5"),
        [row([picture(n, (48, 32)), "What?"], "Art.") for n in range(3)],
    )
    flags = {"model": model, "data": write_rows(tmp_path / "d.jsonl", rows), "codec": "bf16", "val_fraction": 0}
    extract("run", store=f"{BUCKET}/images", plan_only=True, **flags)
    assert len(Location(f"{BUCKET}/images").keys("pending_images/")) == 3
    extract("run", store=f"{BUCKET}/images", **flags)
    assert not Location(f"{BUCKET}/images").keys("pending_images/")
    assert_own_states(f"{BUCKET}/images", Reference(model), rows)


def test_a_remote_store_is_edited_as_a_local_one_is(remote, store, target, tmp_path):
    data = write_rows(tmp_path / "d.jsonl", token_rows(40)[:3])
    for copy in (f"{BUCKET}/edited", tmp_path / "edited"):
        extract("convert", remote, copy)
        assert extract.json("remove", copy, data=data, yes=True)["documents"] == 3
        extract("info", copy, card=True, describe_data=True)
    there, here = Location(f"{BUCKET}/edited"), Location(tmp_path / "edited")
    keys = {*there.keys(), *here.keys()} - {lease.LOCK}
    assert {key: there.read(key) for key in keys} == {key: here.read(key) for key in keys}
    assert extract.json("preview", model=target, data=there)["documents"] == 37


def test_configs_runs_and_exports_can_be_remote_too(store, tmp_path):
    Location(BUCKET).write("c.toml", b"steps = 4\ncheckpoint_every = 1")
    flags = {"config": f"{BUCKET}/c.toml", "store": store.path, "out": f"{BUCKET}/run"} | SMALL_DRAFTER
    train("run", **flags)
    run = tmp_path / "run"
    train("run", **flags | {"out": run})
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
    assert "did not write" in extract.refusal("generate", **out_within_data)
    assert "part of --data" in extract.refusal("generate", **out_within_data | {"data": f"{BUCKET}/in/a.jsonl"})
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

    def outage(self, split, shard, work):
        if (split, shard) == ("train", 2):
            server.stop_gateway()
            restart.start()
        return compute(self, split, shard, work)

    monkeypatch.setattr(shards.ShardMaker, "compute", outage)
    try:
        extract("run", store=f"{BUCKET}/restarted", final_hidden=True, **store_flags)
    finally:
        restart.join()  # this raises if there was no outage
    assert contents(f"{BUCKET}/restarted") == contents(store.path)


def test_a_wrong_key_is_refused(remote, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another dummy")
    assert "AWS_ settings" in extract.refusal("info", remote)


def test_a_store_below_the_datas_prefix_is_not_data(target, tmp_path):
    project = f"{BUCKET}/project"
    Location(project).write("rows.jsonl", write_rows(tmp_path / "rows.jsonl", token_rows(4)).read_bytes())
    extract("run", model=target, data=project, store=f"{project}/store")
    assert "has all its shards already" in extract.notes("run", model=target, data=project, store=f"{project}/store")
    assert extract.json("preview", model=target, data=f"{BUCKET}/projec*")["rows"] == 4


def test_a_profiles_endpoint_keys_and_certificates_serve_stores_and_files(server, remote, tmp_path):
    certificate = tmp_path / "certificate.pem"
    request = [
        "openssl",
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        "-subj",
        "/CN=test",
        "-addext",
        "subjectAltName=IP:127.0.0.1",
    ]
    subprocess.run([*request, "-keyout", certificate, "-out", certificate], check=True, capture_output=True)
    others = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    config = tmp_path / "config"
    variables = {"AWS_CONFIG_FILE": str(config), "AWS_SHARED_CREDENTIALS_FILE": os.devnull, "AWS_PROFILE": "lab"}
    variables["AWS_EC2_METADATA_DISABLED"] = "true"
    with FaultyProxy(server, certificate=certificate) as proxy:
        keys = "aws_access_key_id = dummy\naws_secret_access_key = dummy"
        config.write_text(f"[profile lab]\nendpoint_url = {proxy.endpoint}\n{keys}\n")
        with mock.patch.dict(os.environ, others | variables, clear=True):
            assert "AWS_CA_BUNDLE" in extract.refusal("info", remote)

        requests = []
        proxy.fault_for = requests.append
        variables["AWS_CA_BUNDLE"] = str(certificate)
        # A new process, since tensorstore reads its certificates once.
        with mock.patch.dict(os.environ, others | variables, clear=True):
            program = "import sys, dflash_shared; dflash_shared.open_store(sys.argv[1]).read('train', 0, [2])"
            subprocess.run([sys.executable, "-c", program, remote], check=True)
            with for_writing(f"{BUCKET}/by-profile") as (file, publish):
                file.write_text("text")
                publish()
    assert Location(BUCKET).read("by-profile") == b"text"
    assert not [name for request in requests for name in request.headers if "checksum" in name or "trailer" in name]
    shard_reads = [request for request in requests if "train/hidden/2/c/" in request.path]
    assert shard_reads and all("range" in request.headers for request in shard_reads)


@pytest.mark.parametrize("prefix", ["a store", "a+b=c,(é)&%41"])
def test_documents_are_read_in_place_whatever_the_prefix(prefix, proxy, remote, store):
    path = f"{BUCKET}/{prefix}"
    if path != remote:
        for key, content in contents(store.path).items():
            Location(path).write(key, content)
    requests = []
    proxy.fault_for = requests.append
    assert torch.equal(first_states(path), first_states(store.path))
    assert {"range" in request.headers for request in requests if "hidden/2/c/" in request.path} == {True}


def test_documents_are_read_in_place_from_a_bucket_in_another_region(proxy, remote, store, monkeypatch):
    monkeypatch.setenv("AWS_REGION", "us-east-1")
    proxy.error_headers = {"x-amz-bucket-region": "eu-north-1"}
    shard_reads = []

    def refuse_other_regions(request):
        if request.method == "GET" and "hidden/2/c/" in request.path:
            shard_reads.append(request)
        if "eu-north-1" not in request.headers.get("authorization", request.path):
            return 301, "PermanentRedirect"

    proxy.fault_for = refuse_other_regions
    assert torch.equal(first_states(remote), first_states(store.path))
    assert {"range" in request.headers for request in shard_reads} == {True}


def test_a_presigned_url_is_used_again_until_it_expires(proxy, remote, store, capsys):
    opened = open_store(remote)
    urls = set()
    proxy.fault_for = lambda request: urls.add(request.path)
    opened.read("train", 0, [2])
    with mock.patch.object(s3.Bucket, "presigned_url", autospec=True, side_effect=s3.Bucket.presigned_url) as signing:
        opened.read("train", 0, [2])
        assert signing.call_count == 0
        time.sleep(1)  # a signature holds the second in which it was made
        proxy.fault_for = lambda request: (400, "ExpiredToken") if request.path in urls else None
        assert torch.equal(opened.read("train", 0, [2]).hidden, first_states(store.path))
        assert signing.call_count == 3  # the tokens, the mask and the layer
    assert "warning" not in capsys.readouterr().err


def test_a_wrong_bucket_profile_or_server_is_refused_quickly(proxy, monkeypatch):
    assert "NoSuchBucket" in extract.refusal("info", "s3://absent/store")
    proxy.fault_for = lambda request: (404, "")
    assert "HTTP 404" in extract.refusal("info", f"{BUCKET}/store")
    monkeypatch.setenv("AWS_PROFILE", "absent")
    assert "(absent) could not be found" in extract.refusal("info", f"{BUCKET}/store")


@pytest.mark.parametrize("fault", [(400, "ExpiredToken"), (403, "AccessDenied"), (520, ""), CUT_ANSWER])
def test_a_fault_of_access_is_not_damage(fault, proxy, remote, monkeypatch):
    monkeypatch.setattr(s3, "OUTAGE_SECONDS", 0.05)
    monkeypatch.setattr(part, "_RANGE_READ_RETRIES", 1)
    proxy.fault_for = lambda request: fault if "train/hidden/2/c/" in request.path else None
    with pytest.raises(AccessError, match=f"cannot read {remote}/train/hidden/2/c/0/0") as raised:
        first_states(remote)
    for message in (str(raised.value), extract.refusal("verify", remote)):
        assert "AWS_ settings" in message
        assert "repair" not in message and "damaged" not in message


def test_a_store_is_written_and_read_through_random_faults(proxy, store):
    Location(BUCKET).read("ready")
    draw = random.Random(0)
    faults = [SLOW_DOWN, (500, "InternalError"), (520, ""), DROP, LOSE_ANSWER, CUT_ANSWER]
    proxy.fault_for = lambda request: draw.choice(faults) if draw.random() < 0.3 else None
    extract("convert", store.path, f"{BUCKET}/stormy")
    stormy = open_store(f"{BUCKET}/stormy")
    for document in retry.in_threads(lambda index: stormy.read("train", index, store.layers), range(6)):
        assert torch.equal(document.hidden, store.read("train", document.index, store.layers).hidden)
    assert contents(f"{BUCKET}/stormy") == contents(store.path)
    assert set(proxy.faults) == set(faults)


def test_each_part_of_a_large_file_outlives_faults(proxy, monkeypatch):
    monkeypatch.setattr(s3, "PART_BYTES", 5 << 20)
    Location(BUCKET).read("ready")
    content = random.Random(0).randbytes(11 << 20)
    attempts = Counter()

    def fail_every_request_thrice(request):
        what = (request.method, request.path, request.headers.get("range"))
        attempts[what] += 1
        return {1: SLOW_DOWN, 2: LOSE_ANSWER, 3: CUT_ANSWER}.get(attempts[what])

    proxy.fault_for = fail_every_request_thrice
    with for_writing(f"{BUCKET}/large") as (file, publish):
        file.write_bytes(content)
        publish()
    with for_reading(f"{BUCKET}/large") as file:
        assert file.read_bytes() == content
    assert sum("partNumber" in path for _, path, _ in attempts) == 3


def test_a_file_too_large_for_one_put_goes_in_parts(server, proxy, monkeypatch):
    monkeypatch.setattr(s3, "PART_BYTES", 5 << 20)
    monkeypatch.setattr(s3, "MAX_PUT_BYTES", 6 << 20)
    store = Location(f"{BUCKET}/huge")
    store.read("ready")
    content = random.Random(0).randbytes(11 << 20)
    completions = Counter()

    def limit_puts_and_lose_an_answer(request):
        if int(request.headers.get("content-length", 0)) > 6 << 20:
            return 400, "EntityTooLarge"
        if request.method == "POST" and "uploadId" in request.path:
            completions[request.path] += 1
            return LOSE_ANSWER if completions[request.path] == 1 else None

    proxy.fault_for = limit_puts_and_lose_an_answer
    store.write("shard", content)
    assert store.read("shard") == content
    bucket = store.bucket
    assert not bucket.api.list_multipart_uploads(Bucket=bucket.name, Prefix="huge").get("Uploads")


def test_an_upload_that_another_process_aborts_is_an_error(proxy, server, monkeypatch):
    monkeypatch.setattr(s3, "MAX_PUT_BYTES", 1)
    proxy.fault_for = lambda request: (
        (404, "NoSuchUpload") if "?uploadId" in request.path and request.method == "POST" else None
    )
    with pytest.raises(AccessError, match="aborted"):
        Location(BUCKET).write("aborted", b"content")


def test_a_writer_that_loses_its_lease_within_a_request_does_not_finish_it(proxy, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    checks = []
    Location(BUCKET, lambda: checks.append(None)).write("counted", bytes(1 << 20))

    def fail_before_the_last_chunk():
        del checks[-1:]
        if len(checks) <= 1:
            raise DFlashError("another process is writing")

    with pytest.raises(DFlashError):
        Location(BUCKET, fail_before_the_last_chunk).write("suspended", bytes(1 << 20))
    assert Location(BUCKET).read("suspended") is None


def test_ten_minutes_of_outage_are_announced_once_and_keep_the_lease(proxy, remote, store, monkeypatch, capsys):
    def clock():  # each failed request stands for five seconds
        return 5.0 * proxy.faults.total()

    for module in (retry, tenacity):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=clock))
    monkeypatch.setattr(retry, "_last_fault_at", -math.inf)
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.05)
    opened = open_store(remote)
    opened.read("train", 0, [2])
    holder = Location(f"{BUCKET}/outage")
    with lease.store_lock(holder), ThreadPoolExecutor() as pool:
        proxy.is_down = True
        writing = pool.submit(holder.write, "file", b"late")
        reading = pool.submit(opened.read, "train", 1, [2])
        wait_until(lambda: clock() > 700 and retry.is_waiting())
        proxy.is_down = False
        writing.result()
        assert torch.equal(reading.result().hidden, store.read("train", 1, [2]).hidden)
    assert holder.read("file") == b"late"
    assert capsys.readouterr().err.count("trying again") == 1


def test_ctrl_c_ends_the_wait_for_an_outage(proxy, remote):
    opened = open_store(remote)
    opened.read("train", 0, [2])
    proxy.is_down = True

    def press_when_waiting():
        wait_until(retry.is_waiting)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=press_when_waiting, daemon=True).start()
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            list(retry.in_threads(lambda index: opened.read("train", index, [2]), [1]))
    finally:
        signal.signal(signal.SIGINT, handler)
        proxy.is_down = False
    wait_until(lambda: not retry.is_waiting())


def test_a_write_is_not_repeated_once_the_lease_is_lost(proxy, server, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.05)
    with mock.patch.dict(os.environ, server.environment):
        newcomer = Location(f"{BUCKET}/passed")
        newcomer.read(".lock")

    def take_over_during_the_upload(request):
        if request.path.endswith("/run.json"):
            newcomer.write(".lock", b"a writer that took over")
            time.sleep(3 * lease.RENEW_SECONDS)  # until a renewal is overdue
            return SLOW_DOWN

    proxy.fault_for = take_over_during_the_upload
    with for_writing(str(newcomer), ["run.json"]) as (folder, publish):
        folder.mkdir()
        (folder / "run.json").write_text("late")
        with pytest.raises(DFlashError, match="another process is writing"):
            publish()
    shutil.rmtree(folder.parents[1])  # what was not sent has been kept
    assert proxy.faults[SLOW_DOWN] == 1
    assert newcomer.keys() == [".lock"]


def test_a_worker_writes_only_while_rank_0_has_the_lease(monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.1)
    holder = Location(f"{BUCKET}/led")
    with lease.store_lock(holder):
        worker = lease.under_lease(holder.path, lease.holder_of(holder))
        worker.write("early", b"1")
        Location(holder.path).write(".lock", b"a writer that took over")
        time.sleep(lease.RENEW_SECONDS)
        with pytest.raises(DFlashError, match="another process is writing"):
            (worker / "appended/1").write("late", b"2")
    assert holder.keys() == [".lock", "early"]


@pytest.mark.parametrize(("seconds", "looks"), [(2, 1), (60, 2)])
def test_a_worker_trusts_a_slow_look_at_the_lease_but_not_a_very_slow_one(seconds, looks, proxy, monkeypatch):
    path = f"{BUCKET}/far-{seconds}"
    Location(path).write(".lock", b"holder")
    requests = []
    proxy.fault_for = requests.append
    monkeypatch.setattr(lease, "time", SimpleNamespace(time=lambda: seconds if requests else 0))
    lease.under_lease(path, "holder").write("file", bytes(1 << 20))
    assert [request.method for request in requests] == looks * ["GET"] + ["PUT"]
