"""`dflash-train sweep`: plan, then give each missing run a process and a share of the devices."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import SimpleQueue

import torch

from dflash_shared.errors import DFlashError
from dflash_shared.processes import how_it_ended, launched_rank
from dflash_shared.storage.local import is_vacant
from dflash_shared.storage.location import Location
from dflash_shared.terminal import note, printable
from dflash_train.runtime.signals import Stop, stop_requests
from dflash_train.sweep.file import read_sweep
from dflash_train.sweep.folder import SWEEP_FILE, read_info
from dflash_train.sweep.plan import Job, plan


def sweep(path: str, out: str, at_once: int | None, index: int | None, dry_run: bool) -> int:
    """The signal that stopped it, or 0."""
    if launched_rank()[1] > 1:
        raise DFlashError("a sweep starts its own processes; leave out torchrun, and give each node an --index")
    file, place = read_sweep(path), Location(out)
    vacant = is_vacant(place.folder) if place.folder else not place.keys()
    before = None if vacant else read_info(place)
    if not vacant and not before:
        raise DFlashError(f"{place} exists and is not a sweep; choose a new or empty folder as --out")
    info, jobs = plan(file, str(place), before)
    if index is not None and index >= len(jobs):
        raise DFlashError(f"--index {index} is beyond the sweep's {len(jobs)} runs; give 0 to {len(jobs) - 1}")
    done = {f"scores/{key}" for key in place.keys("scores/")}
    if dry_run:
        for number, job in enumerate(jobs):
            print(printable(f"{number:>4}  {'done ' if job.run.scores in done else 'to do'}  {job.label}"))
        return 0
    place.write(SWEEP_FILE, info.model_dump_json(indent=1).encode())
    chosen = jobs if index is None else [jobs[index]]
    waiting = [job for job in chosen if job.run.scores not in done]
    note(f"{len(waiting)} of {len(chosen)} runs to do")
    failures, stopped_by = _Pool(place).run(waiting, at_once) if waiting else ({}, 0)
    if failures and not stopped_by:
        label, cause = next(iter(failures.items()))
        raise DFlashError(f"{len(failures)} of {len(chosen)} runs failed; the first is {label}: {cause}")
    if not stopped_by:
        print(f"{place} holds the results; compare them with `dflash-train report`")
    return stopped_by


def device_shares(jobs: list[Job], at_once: int | None, gpus: list[str], threads: int) -> list[dict[str, str]]:
    """An environment for each run that goes on at once. With few runs left, each gets several GPUs."""
    needed = max(job.train.workers or (len(gpus) if job.train.fsdp else 1) for job in jobs) or 1
    count = min(at_once or max(1, len(gpus) // needed), len(jobs))
    shares = [{"OMP_NUM_THREADS": str(max(1, threads // count))} for _ in range(count)]
    each = max(1, len(gpus) // count)
    for number, share in enumerate(shares if gpus else ()):
        share["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[number * each % len(gpus) :][:each])
    return shares


def _gpus(jobs: list[Job]) -> list[str]:
    if any(job.train.device not in ("auto", "cuda") for job in jobs):
        return []
    count, visible = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[:count] if visible else list(map(str, range(count)))


class _Pool:
    def __init__(self, place: Location) -> None:
        self._place = place
        self._running: set[subprocess.Popen[str]] = set()
        self._shares: SimpleQueue[dict[str, str]] = SimpleQueue()

    def run(self, jobs: list[Job], at_once: int | None) -> tuple[dict[str, str], int]:
        """The cause of each failure by label, and the signal that stopped the rest."""
        for share in device_shares(jobs, at_once, _gpus(jobs), torch.get_num_threads()):
            self._shares.put(share)
        with stop_requests(self._ask_to_stop) as stop:
            threads = ThreadPoolExecutor(self._shares.qsize())  # not a `with`, which would outwait a second Ctrl-C
            causes = list(threads.map(lambda job: self._attempt(job, stop), jobs))
        threads.shutdown()
        return {job.label: cause for job, cause in zip(jobs, causes, strict=True) if cause}, stop.signal

    def _ask_to_stop(self) -> None:
        for process in list(self._running):
            process.terminate()

    def _attempt(self, job: Job, stop: Stop) -> str | None:
        if stop.signal:
            return None
        self._place.write(job.run.failure, None)
        share = self._shares.get()
        try:
            cause = self._in_a_process(job, share, stop)
        finally:
            self._shares.put(share)
        if cause and not stop.signal:
            self._place.write(job.run.failure, cause.encode())
        return cause

    def _in_a_process(self, job: Job, share: dict[str, str], stop: Stop) -> str | None:
        settings = {
            "train": job.train.model_dump(mode="json", exclude_unset=True),
            "judge": job.judge.model_dump(mode="json"),
            "store_ids": job.store_ids,
        }
        with subprocess.Popen(
            [sys.executable, "-P", "-m", "dflash_train.sweep.job"],
            env=os.environ | share | {"TTY_COMPATIBLE": "0"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,  # Ctrl-C reaches it through us, and so only once
        ) as process:
            assert process.stdin and process.stdout
            self._running.add(process)
            if stop.signal:
                process.terminate()
            with suppress(BrokenPipeError):
                order = json.dumps(settings | {"sweep": str(self._place), "scores": job.run.scores})
                os.write(process.stdin.fileno(), f"{order}\n".encode())
            last = ""
            for last in map(str.rstrip, process.stdout):
                note(f"[{job.label}] {last.replace('error: ', 'failed: ', 1)}")
            status = process.wait()
        self._running.discard(process)
        if status == 1 and last:
            return last.removeprefix("error: ")
        return f"its process {how_it_ended(status)}; repeat the command to go on" if status else None
