"""Extraction and then FSDP training on two "nodes" and S3, under seeded random faults. docs/results.md reports it.

    python tests/bench/soak.py --work FOLDER [--faults 30] [--seed 0]

Each stage runs once undisturbed, and once with half of the faults. This script plays the scheduler: when a node fails,
it ends the other and starts the same command again. The store's bytes and the final weights must be the same both
times. It needs SeaweedFS's `weed`, and FOLDER must be new. Each node's output is kept there.
"""

import argparse
import hashlib
import json
import os
import random
import re
import signal
import sys
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import boto3
import psutil
from botocore.config import Config

sys.path.insert(0, str(Path(__file__).parent.parent))

from support.helpers import SMALL_DRAFTER, arguments, make_target, token_rows, write_rows
from support.processes import BIN
from support.s3 import BUCKET, KEYS, FaultyProxy, Server, free_ports
from support.torchrun import torchrun

KINDS = ("kill", "SIGSTOP", "S3 outage", "503s", "cut file")
DOCUMENTS = 6000
STEPS = 900
CHECKPOINT_EVERY = 10
LATENCY_SECONDS = 0.1  # of every request; without it the tiny job would end within its first fault
STALL_SECONDS = 15
LONGEST_FAULT_SECONDS = 20  # of an outage or a storm of 503s
GRACE_SECONDS = 3  # that a node gets to end by itself, after the other has failed
HANG_SECONDS = 400  # without progress; then the soak has failed
POLL_SECONDS = 0.5


class Bucket:
    """The objects under a prefix, reached past the faulty proxy."""

    def __init__(self, server, prefix):
        self.address = f"{BUCKET}/{prefix}"
        self._name = BUCKET.removeprefix("s3://")
        self._prefix = f"{prefix}/"
        self._client = boto3.client(
            "s3",
            endpoint_url=server.endpoint,
            aws_access_key_id=KEYS["AWS_ACCESS_KEY_ID"],
            aws_secret_access_key=KEYS["AWS_SECRET_ACCESS_KEY"],
            config=Config(request_checksum_calculation="when_required"),
        )

    def names(self, folder=""):
        pages = self._client.get_paginator("list_objects_v2").paginate(Bucket=self._name, Prefix=self._prefix + folder)
        return [entry["Key"].removeprefix(self._prefix) for page in pages for entry in page.get("Contents", [])]

    def read(self, name):
        return self._client.get_object(Bucket=self._name, Key=self._prefix + name)["Body"].read()

    def cut(self, name):
        content = self.read(name)
        self._client.put_object(Bucket=self._name, Key=self._prefix + name, Body=content[: len(content) // 2])

    def checksums(self, folder=""):
        return {name: hashlib.sha256(self.read(name)).hexdigest() for name in self.names(folder)}


class Extraction:
    name = "extraction"
    stride = 1  # progress is counted in commit records

    def __init__(self, bucket, model, data):
        self.bucket = bucket
        flags = {"model": model, "data": data, "store": bucket.address, "shard_tokens": 500, "top_k": 8}
        self.command = arguments(BIN / "dflash-extract", "run", stall_seconds=STALL_SECONDS, **flags)

    def progress(self):
        return len(self.bucket.names("commits/"))

    def files_to_cut(self):
        return [name for name in self.bucket.names() if "lock" not in name]

    def result(self):
        return self.bucket.checksums()


class Training:
    name = "training"
    stride = CHECKPOINT_EVERY  # progress is the step of the latest checkpoint

    def __init__(self, bucket, store):
        self.bucket = bucket
        flags = SMALL_DRAFTER | {"store": store.address, "out": bucket.address, "optimizer": "muon", "fsdp": True}
        flags |= {"steps": STEPS, "rows_per_step": 2, "checkpoint_every": CHECKPOINT_EVERY, "eval_every": 100}
        self.command = arguments(BIN / "dflash-train", "run", stall_seconds=STALL_SECONDS, eval_documents=8, **flags)

    def progress(self):
        found = re.findall(r"step-(\d+)/model", " ".join(self.bucket.names("checkpoints/")))
        return max(map(int, found), default=0)

    def files_to_cut(self):
        return self.bucket.names(f"checkpoints/step-{self.progress():07d}/")

    def result(self):
        return self.bucket.checksums(f"checkpoints/step-{STEPS:07d}/model")


class Job:
    """A stage's command on two nodes, started again whenever it fails."""

    def __init__(self, stage, environment, log):
        self.stage = stage
        self.starts = 0
        self._environment = os.environ | environment | {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
        self._log = log
        self._nodes = []
        self._processes = set()  # every one that was seen, since a killed torchrun leaves its worker behind
        self._failed_at = None

    def start(self):
        self.starts += 1
        self._failed_at = None
        self.remark(f"start {self.starts}")
        (port,) = free_ports(1)
        self._nodes = []
        for node in range(2):
            with self._log.open("ab") as log:
                command = torchrun(port, nodes=2, node=node) + self.stage.command
                self._nodes.append(psutil.Popen(command, env=self._environment, stdout=log, stderr=log))

    def remark(self, text):
        with self._log.open("a") as log:
            print(f"--- {time.strftime('%X')} {text}", file=log)

    def mark(self):
        return Mark(time.monotonic(), self.stage.progress(), self.starts)

    def workers(self):
        """Return each node's worker, if it has one now."""
        found = []
        for node in self._nodes:
            with suppress(psutil.NoSuchProcess):
                found += node.children()
        self._processes.update(found)
        return found

    def wake(self):
        """Let a worker go on that was stopped, and that the job has done without."""
        for worker in self.workers():
            with suppress(psutil.NoSuchProcess):
                worker.resume()

    def end(self):
        """Kill all that is left of it."""
        for process in [*self._nodes, *self.workers(), *self._processes]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        for node in self._nodes:
            node.wait()
        self._processes.clear()

    def has_succeeded(self):
        """Look at the nodes, as a scheduler does. This also restarts a job that has failed."""
        self.workers()
        statuses = [node.poll() for node in self._nodes]
        if statuses == [0, 0]:
            return True
        if any(statuses):
            self._failed_at = self._failed_at or time.monotonic()
            if None not in statuses or time.monotonic() > self._failed_at + GRACE_SECONDS:
                self.end()
                self.start()
        return False

    def wait_for_restart(self):
        starts = self.starts
        while self.starts == starts and not self.has_succeeded():
            time.sleep(POLL_SECONDS)

    def run_until(self, progress=None):
        """Let it run until it has got that far, or to its end. Return whether it has ended."""
        furthest = 0
        deadline = time.monotonic() + HANG_SECONDS
        while not self.has_succeeded():
            now = self.stage.progress()
            if progress is not None and now >= progress:
                return False
            if now > furthest:
                furthest = now
                deadline = time.monotonic() + HANG_SECONDS
            if time.monotonic() > deadline:
                sys.exit(f"{self.stage.name} made no progress for {HANG_SECONDS} s; see {self._log}")
            time.sleep(POLL_SECONDS)
        return True


@dataclass
class Mark:
    """How things stood just before a fault, or at the job's end."""

    time: float
    progress: int
    starts: int


def inject(kind, job, proxy, chance):
    """Cause a fault, and return a description of it and how long it was kept up."""
    if kind == "cut file":  # as a crash leaves it
        job.end()
        name = chance.choice(job.stage.files_to_cut())
        job.stage.bucket.cut(name)
        return name, 0.0
    if kind in ("kill", "SIGSTOP"):
        workers = job.workers()
        rank = chance.randrange(len(workers))
        workers[rank].send_signal(signal.SIGKILL if kind == "kill" else signal.SIGSTOP)
        if kind == "kill":  # the other node may go on for a while, which is no recovery
            job.wait_for_restart()
        else:
            time.sleep(1.5 * STALL_SECONDS)  # long enough to be noticed
        return f"rank {rank}", 0.0

    seconds = chance.uniform(3, LONGEST_FAULT_SECONDS)
    proxy.is_down = kind == "S3 outage"
    proxy.failing_share = chance.uniform(0.3, 1)
    time.sleep(seconds)
    proxy.is_down = False
    proxy.failing_share = 0.0
    return f"{seconds:.0f} s", seconds


def run_unbroken(stage, proxy, log):
    """Return the seconds that the stage takes in all, and those that it takes for one unit of progress."""
    job = Job(stage, proxy.environment, log)
    began = time.monotonic()
    job.start()
    try:
        job.run_until(2 * stage.stride)
        under_way = job.mark()
        job.run_until()
        end = job.mark()
    finally:
        job.end()
    return end.time - began, (end.time - under_way.time) / (end.progress - under_way.progress)


def run_broken(stage, proxy, log, kinds, length, pace, chance):
    """Run a stage with these kinds of fault spread over its `length`, and return its seconds and the faults.

    A fault has lost the time until the next one, less what the progress in between takes at the unbroken `pace`.
    """
    job = Job(stage, proxy.environment, log)
    places = sorted(chance.uniform(0.02, 0.6) * length for _ in kinds)
    faults = []
    marks = []
    began = time.monotonic()
    job.start()
    try:
        for kind, place in zip(kinds, places, strict=True):
            if job.run_until(place):
                sys.exit(f"{stage.name} ended before all its faults; ask for fewer")
            job.wake()
            time.sleep(chance.uniform(0, 0.5))  # so that it does not always come just after a write
            marks.append(job.mark())
            job.remark(f"{kind} at {marks[-1].progress}")
            detail, lasted = inject(kind, job, proxy, chance)
            faults.append({"stage": stage.name, "kind": kind, "detail": detail, "lasted": lasted})
            print(faults[-1], file=sys.stderr, flush=True)
            # Writes that were under way may still arrive, so the next two do not show that it has recovered.
            job.run_until(max(marks[-1].progress, stage.progress()) + 3 * stage.stride)
        job.run_until()
        marks.append(job.mark())
    finally:
        job.end()
    for fault, (before, after) in zip(faults, pairwise(marks), strict=True):
        fault["lost"] = after.time - before.time - pace * (after.progress - before.progress)
        fault["restarts"] = after.starts - before.starts
    return marks[-1].time - began, faults


def soak(work, server, proxy, fault_count, chance):
    model = make_target(work / "target")
    data = write_rows(work / "data.jsonl", token_rows(DOCUMENTS))
    stores = {side: Bucket(server, f"{side}/store") for side in ("unbroken", "broken")}
    runs = {side: Bucket(server, f"{side}/run") for side in stores}
    pairs = [
        [Extraction(stores[side], model, data) for side in stores],
        [Training(runs[side], stores[side]) for side in stores],
    ]
    report = {"stages": {}, "faults": []}
    for unbroken, broken in pairs:
        plain_seconds, pace = run_unbroken(unbroken, proxy, work / f"{unbroken.name}-unbroken.log")
        kinds = [KINDS[number % len(KINDS)] for number in range(fault_count // len(pairs))]
        chance.shuffle(kinds)
        log = work / f"{broken.name}.log"
        seconds, faults = run_broken(broken, proxy, log, kinds, unbroken.progress(), pace, chance)
        expected = unbroken.result()
        report["faults"] += faults
        report["stages"][broken.name] = {
            "files_compared": len(expected),
            "equal": bool(expected) and broken.result() == expected,
            "unbroken_seconds": round(plain_seconds),
            "seconds": round(seconds),
        }
    return report


def print_report(report):
    by_kind = defaultdict(list)
    for fault in report["faults"]:
        by_kind[fault["stage"], fault["kind"]].append(fault)
    print("| Stage | Fault | Count | Restarts | Seconds that S3 failed | Seconds lost |\n|---|---|---|---|---|---|")
    for (stage, kind), faults in sorted(by_kind.items()):
        sums = [f"{sum(fault[key] for fault in faults):.0f}" for key in ("restarts", "lasted", "lost")]
        print("|", " | ".join([stage, kind, str(len(faults)), *sums]), "|")
    print(json.dumps(report["stages"], indent=2))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--work", required=True, type=Path)
    parser.add_argument("--faults", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    work = options.work.resolve()
    (work / "s3").mkdir(parents=True)

    server = Server(work / "s3")
    os.environ |= server.environment
    server.start()
    try:
        with FaultyProxy(server, options.seed) as proxy:
            proxy.fault_for = lambda _: time.sleep(LATENCY_SECONDS)
            report = soak(work, server, proxy, options.faults, random.Random(options.seed))
    finally:
        server.stop()
    (work / "report.json").write_text(json.dumps(report, indent=2))
    print_report(report)
    if not all(stage["equal"] for stage in report["stages"].values()):
        sys.exit("the faults changed the result")


if __name__ == "__main__":
    main()
