"""Starting the processes of a run: one for each local GPU, or those that torchrun has started."""

import multiprocessing
import os
import signal
import socket
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from multiprocessing.connection import wait
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from dflash_shared.devices import pick_device
from dflash_shared.errors import DFlashError, reason
from dflash_shared.processes import end_with_parent, how_it_ended, launched_rank, require_one_launcher, started
from dflash_shared.terminal import note
from dflash_train.group import ALONE, Group
from dflash_train.settings import TrainSettings
from dflash_train.signals import Stop, stop_requests

T = TypeVar("T")
Work = Callable[[Group, torch.device], T]

_PATIENCE = timedelta(minutes=20)  # enough for a slow reader or a compilation, and then a node is taken to be lost
_LEADER_PATIENCE = timedelta(hours=2)  # while it validates, saves or uploads


class _PeerLost(DFlashError):
    pass


def launch(settings: TrainSettings, rows_per_step: Callable[[], int], work: Work[T]) -> T | None:
    """The leader's result. None in the other processes of a torchrun."""
    rank, size = launched_rank()
    require_one_launcher(settings.workers)
    if size > 1:
        device = _device(settings, int(os.environ.get("LOCAL_RANK", 0)))
        with _joined(Group(rank, size), device, None) as group:
            result = work(group, device)
        return None if rank else result
    size = settings.workers or 1
    if not settings.workers and _on_gpus(settings) and (gpus := torch.cuda.device_count()) > 1:
        rows = rows_per_step()
        size = gpus if settings.fsdp else -(-rows // -(-rows // gpus))  # as few as take a step in the same time
        if size < gpus:
            note(f"using {size} of {gpus} GPUs; a --rows-per-step that is a multiple of {gpus} uses all")
    return work(ALONE, _device(settings, 0)) if size == 1 else _supervise(settings, size, work)


def _on_gpus(settings: TrainSettings) -> bool:
    return settings.device in ("auto", "cuda") and torch.cuda.is_available()


def _device(settings: TrainSettings, local_rank: int) -> torch.device:
    if _on_gpus(settings) and local_rank >= torch.cuda.device_count():
        raise DFlashError(f"there are more processes than the {torch.cuda.device_count()} visible GPUs; start fewer")
    device = pick_device(f"cuda:{local_rank}" if _on_gpus(settings) else settings.device)
    if local_rank and device.type != "cpu" and not _on_gpus(settings):
        raise DFlashError(f"several processes cannot share --device {settings.device}; use cpu, or cuda for a GPU each")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


@contextmanager
def _joined(group: Group, device: torch.device, board: dist.Store | None) -> Iterator[Group]:
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    try:
        dist.init_process_group(backend, store=board, rank=group.rank, world_size=group.size, timeout=_PATIENCE)
        group = replace(group, patient=dist.new_group(backend="gloo", timeout=_LEADER_PATIENCE))
        yield group
        group.by_leader(lambda: None)  # nobody leaves while another still needs it
    except RuntimeError as error:
        if not isinstance(error, dist.DistError) and "gloo" not in str(error):
            raise
        raise _PeerLost(f"another worker has stopped ({reason(error)}); repeat the command to go on") from None
    dist.destroy_process_group()


def _supervise(settings: TrainSettings, size: int, work: Work[T]) -> T:
    """This process only watches, so that it can end the rest when one fails in the middle of an exchange."""
    spawn = multiprocessing.get_context("spawn")
    reports, threads = spawn.SimpleQueue(), max(1, torch.get_num_threads() // size)
    with tempfile.TemporaryDirectory(prefix="dflash-group-") as folder:
        shared = settings, work, os.path.join(folder, "board"), threads, reports
        children = [spawn.Process(target=_child, args=(Group(rank, size), *shared)) for rank in range(size)]
        with started(children):
            with stop_requests(lambda: _ask_to_stop(children)) as stop:
                while not any(child.exitcode for child in children) and (
                    alive := [c for c in children if c.is_alive()]
                ):
                    wait([child.sentinel for child in alive])
            ended = {rank: child.exitcode for rank, child in enumerate(children) if child.exitcode}
    return _outcome([reports.get() for _ in iter(reports.empty, True)], ended, stop)


def _ask_to_stop(children: list[Any]) -> None:
    for child in children:
        child.terminate()


def _outcome(reports: list[Any], ended: dict[int, int], stop: Stop) -> Any:
    if not ended:
        return reports[0]
    errors = [each for each in reports if isinstance(each, DFlashError | OSError)]
    if causes := [each for each in errors if not isinstance(each, _PeerLost)]:
        raise causes[0]
    if stop.signal and -signal.SIGTERM in ended.values():  # before the first step, when there is nothing to save
        raise KeyboardInterrupt
    rank = min(ended, key=ended.__getitem__)
    raise DFlashError(f"worker {rank} {how_it_ended(ended[rank])}; repeat the command to go on")


def _child(group: Group, settings: TrainSettings, work: Work[Any], board: str, threads: int, reports: Any) -> None:
    end_with_parent()
    torch.set_num_threads(threads)
    if "lo" in dict(socket.if_nameindex()).values():
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # all are on this machine, so no port need face outward
    try:
        device = _device(settings, group.rank)
        with _joined(group, device, dist.FileStore(board, group.size)) as joined:
            result = work(joined, device)
    except (DFlashError, OSError) as error:
        reports.put(error)
        os._exit(1)
    if group.leads:
        reports.put(result)
