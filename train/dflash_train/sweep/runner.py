"""`dflash-train sweep`: plan the runs, then give each missing one a process and a share of the devices.

A run has a process of its own so that its crash or its lack of memory spares the others.
"""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial

import torch

from dflash_shared.errors import DFlashError
from dflash_shared.processes import Task, how_it_ended, launched_rank
from dflash_shared.storage.lease import is_vacant
from dflash_shared.storage.location import Location
from dflash_shared.storage.permissions import restrict
from dflash_shared.store.reader import manifest_files
from dflash_shared.terminal import note, printable, progress
from dflash_train.drafter.finite import NotFinite
from dflash_train.evaluation.evaluate import score_drafter
from dflash_train.evaluation.scores import Scores
from dflash_train.run.folder import write_record
from dflash_train.runtime.devices import ANY_GPU
from dflash_train.runtime.signals import stop_requests
from dflash_train.settings import TrainSettings
from dflash_train.sweep.folder import SWEEP_FILE, read_info, read_scores
from dflash_train.sweep.plan import Job, plan, read_sweep
from dflash_train.training.train import train

DeviceShare = dict[str, str]  # the environment variables that confine a process to its threads and GPUs


def sweep(path: str, out: str, at_once: int | None, index: int | None, dry_run: bool) -> int:
    """Carry out the runs in the file at `path` that `out` lacks. Return the signal that stopped the sweep, or 0."""
    _, world_size = launched_rank()
    if world_size > 1:
        raise DFlashError("a sweep starts its own processes; leave out torchrun, and give each node an --index")
    file = read_sweep(path)
    place = Location(out)
    is_empty = is_vacant(place.folder) if place.folder else not place.keys()
    earlier = read_info(place)
    if earlier is None and not is_empty:
        raise DFlashError(f"{place} exists and is not a sweep; choose a new or empty folder as --out")
    info, jobs = plan(file, str(place), earlier)
    if index is not None and index >= len(jobs):
        raise DFlashError(f"--index {index} is beyond the sweep's {len(jobs)} runs; give 0 to {len(jobs) - 1}")
    if dry_run:
        for number, job in enumerate(jobs):
            scores = read_scores(place, job.run)
            state = "to do" if scores is None else "failed" if scores.diverged else "done"
            print(printable(f"{number:>4}  {state:<5}  {job.label}"))
        return 0

    stores = [path for job in jobs for path in (job.train.store, *(job.train.add_store or ()), job.evaluation.store)]
    restrict(place, manifest_files(*stores), is_folder=True)
    write_record(place, SWEEP_FILE, info, indent=1)
    chosen = jobs if index is None else [jobs[index]]
    to_do = []
    for job in chosen:
        scores = read_scores(place, job.run)
        if scores is None:
            to_do.append(job)
        elif scores.diverged:
            note(f"warning: {job.label} failed, and is not tried again with the same settings: {scores.diverged}")
    note(f"{len(to_do)} of {len(chosen)} runs to do")
    causes, stop_signal = _run_jobs(to_do, at_once, place) if to_do else ({}, 0)
    if stop_signal:
        return stop_signal

    if failed := [job.label for job in to_do if job.label in causes]:
        raise DFlashError(f"{len(failed)} of {len(chosen)} runs failed; the first is {failed[0]}: {causes[failed[0]]}")
    print(f"{place} holds the results; compare them with `dflash-train report`")
    return 0


def _run_jobs(jobs: list[Job], at_once: int | None, place: Location) -> tuple[dict[str, str], int]:
    """Give each share of the devices one job after another. Return each failure's cause by label, and any signal."""
    # If a job names its device, no GPUs are shared out. Otherwise they are named as in CUDA_VISIBLE_DEVICES.
    gpu_count = torch.cuda.device_count() if all(job.train.device in ANY_GPU for job in jobs) else 0
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = visible.split(",")[:gpu_count] if visible else [str(number) for number in range(gpu_count)]
    shares = device_shares(jobs, at_once, gpus, torch.get_num_threads())
    waiting = deque(jobs)
    running: dict[str, Task] = {}
    causes: dict[str, str] = {}
    lock = threading.RLock()

    def work_through_jobs(share: DeviceShare) -> None:
        while True:
            with lock:
                if stop.signal or not waiting:
                    return
                job = waiting.popleft()
                place.delete(job.run.failure)  # the record of an earlier attempt
                # TTY_COMPATIBLE makes rich print lines of progress and draw no bar.
                task = running[job.label] = Task(partial(run_job, job, str(place)), share | {"TTY_COMPATIBLE": "0"})
                process = task.start()
            with task, process:
                for line in process.stdout or ():
                    note(f"[{job.label}] {line.rstrip()}")
                status = process.wait()
                errors = task.take_errors()
            del running[job.label]
            if stop.signal:
                return
            if errors or status:
                cause = str(errors[0]) if errors else f"its process {how_it_ended(status)}; repeat the command"
                note(f"[{job.label}] failed: {cause}")
                causes[job.label] = cause
                place.write(job.run.failure, cause.encode())
            with lock:
                advance(1, f"{len(running)} running, {len(waiting)} waiting")

    def signal_running(send: Callable[[Task], None]) -> None:
        with lock:
            waiting.clear()
            for task in list(running.values()):
                send(task)

    with (
        progress("sweep", len(jobs), "runs") as advance,
        stop_requests(partial(signal_running, Task.terminate)) as stop,
        ThreadPoolExecutor(len(shares)) as threads,
    ):
        try:
            for thread in as_completed([threads.submit(work_through_jobs, share) for share in shares]):
                thread.result()
        finally:
            signal_running(Task.kill)
    return causes, stop.signal


def run_job(job: Job, sweep_folder: str) -> None:
    """Train, evaluate, and write the scores. This is all that a run's process does."""
    place = Location(sweep_folder)
    # The plan set `out` as text, with no validation. Validating makes it a Path if it is local.
    settings = TrainSettings.model_validate(job.train.model_dump(mode="json", exclude_unset=True))
    try:
        outcome = train(settings, job.train_store_ids)
        if outcome and outcome.signal:
            sys.exit(128 + outcome.signal)
        documents, _ = score_drafter(str(settings.out), job.evaluation, job.evaluation_store_id)
    except NotFinite as error:
        # The same settings would diverge again. So this is the run's result, and the sweep does not try it twice.
        write_record(place, job.run.scores, Scores(documents=[], diverged=str(error)))
        raise
    write_record(place, job.run.scores, Scores(documents=documents))


def device_shares(jobs: list[Job], at_once: int | None, gpus: list[str], threads: int) -> list[DeviceShare]:
    """Divide the GPUs and threads into one share for each run that is under way at once.

    With fewer runs than GPUs a share has several. With `at_once` above their number, shares have one in common.
    """
    if not at_once:
        most_needed = max(job.train.workers or (len(gpus) if job.train.fsdp else 1) for job in jobs)
        at_once = max(1, len(gpus) // most_needed) if gpus else 1
    count = min(at_once, len(jobs))
    threads_per_share = max(1, threads // count)
    gpus_per_share = max(1, len(gpus) // count)

    shares = []
    for number in range(count):
        share = {"OMP_NUM_THREADS": str(threads_per_share)}
        if gpus:
            first = number * gpus_per_share % len(gpus)
            share["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[first : first + gpus_per_share])
        shares.append(share)
    return shares
