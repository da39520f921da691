"""Ending a job in which a rank has stopped or is stuck, and naming that rank.

A rank that is stopped, or whose node is lost, sends no more heartbeats. One that is stuck still does, and soon all the
others wait for it in a collective. So the job has stalled when no rank has made progress for as long as its present
work allows, and the rank to blame is the one that has entered the fewest collectives.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch.distributed as dist

from dflash_shared.heartbeats import Heartbeats, repeating
from dflash_shared.processes import end_now
from dflash_shared.storage import outage
from dflash_train.runtime.progress import Progress
from dflash_train.runtime.ranks import Ranks
from dflash_train.runtime.sentinel import sentinel

_STOP_SECONDS = 20.0  # that a rank gets to finish its step once the job is asked to stop, if steps are short
_STOP_STEPS = 3  # the same, in the longest pauses seen so far
_SENTINEL_DELAY_SECONDS = 3.0  # so that the other ranks name a stopped one, before they lose their connection to it


class Status(NamedTuple):
    """What a rank's heartbeat says of its main thread."""

    doing: str
    idle_seconds: float
    is_overdue: bool  # it has been idle for longer than its work allows
    holds_up_stop: bool  # it has been idle for too long to be waited for after a signal
    is_asked_to_stop: bool
    collectives: int  # that it has entered


def find_stall(beats: Heartbeats, world_size: int, stall_seconds: float, is_asked_to_stop: bool = False) -> str | None:
    """Return the error that ends the job, or None if it has not stalled."""
    silent = [rank for rank in beats.silent() if rank < world_size]
    if silent:
        return _stopped(_names(beats, silent), stall_seconds)

    statuses = [Status(*fields) for rank in range(world_size) if (fields := beats.status_of(rank))]
    if len(statuses) < world_size:  # some are still starting
        return None
    is_asked_to_stop = is_asked_to_stop or any(status.is_asked_to_stop for status in statuses)
    # The status of a rank that was stopped a short while ago is still that of its last beat.
    gone_quiet = [rank for rank in range(world_size) if beats.quiet_seconds(rank) > _STOP_SECONDS]
    holding_up = [status.holds_up_stop or rank in gone_quiet for rank, status in enumerate(statuses)]
    if all(status.is_overdue for status in statuses):
        cure = f"repeat the command to go on, with more than --stall-seconds {stall_seconds:g} if it was only slow"
    elif is_asked_to_stop and all(holding_up):
        cure = "the run is stopped without saving, and the same command goes on from its last checkpoint"
    else:
        return None

    if gone_quiet:
        return (
            f"{_names(beats, gone_quiet)} gave no sign of life for {beats.quiet_seconds(gone_quiet[0]):.0f} s; {cure}"
        )
    fewest = min(status.collectives for status in statuses)
    behind = [rank for rank, status in enumerate(statuses) if status.collectives == fewest]
    first = statuses[behind[0]]
    return f"{_names(beats, behind)} made no progress for {first.idle_seconds:.0f} s while {first.doing}; {cure}"


def _names(beats: Heartbeats, ranks: list[int]) -> str:
    return " and ".join(beats.name_of(rank) for rank in ranks)


def _stopped(names: str, stall_seconds: float) -> str:
    return (
        f"{names} gave no sign of life for --stall-seconds {stall_seconds:g}; "
        "check for a stopped process or a lost node, and repeat the command to go on"
    )


@contextmanager
def reporting(board: dist.Store, ranks: Ranks, stall_seconds: float) -> Iterator[Heartbeats]:
    """Send this rank's heartbeats during the block, with its progress, for someone to give to `find_stall`."""
    beats = Heartbeats(board, ranks.rank, ranks.world_size, stall_seconds)

    def report() -> None:
        beats.status = _next_status(ranks.progress, beats.interval, stall_seconds)

    with beats.beating(), repeating(beats.interval, report):
        yield beats


def _next_status(progress: Progress, seconds_passed: float, stall_seconds: float) -> Status:
    """Add the time since the last status. It is not read from a clock, so a suspended job wakes with none added."""
    # An outage of the storage is waited out elsewhere, and has its own limit. A job that must stop cannot afford it.
    if outage.is_waiting() and not progress.is_asked_to_stop:
        progress.idle_seconds = 0.0
    else:
        progress.idle_seconds += seconds_passed
    seconds_to_stop = _STOP_SECONDS + _STOP_STEPS * progress.longest_pause
    return Status(
        doing=progress.doing,
        idle_seconds=progress.idle_seconds,
        is_overdue=progress.idle_seconds > progress.patience * stall_seconds,
        holds_up_stop=progress.patience == 1 and progress.idle_seconds > seconds_to_stop,
        is_asked_to_stop=progress.is_asked_to_stop,
        collectives=progress.count_collectives(),
    )


@contextmanager
def ending_at_a_stall(board: dist.Store, ranks: Ranks, stall_seconds: float) -> Iterator[None]:
    """Watch all ranks from this one, which has no parent of ours to do so. A stall ends this process."""
    with reporting(board, ranks, stall_seconds) as beats, ExitStack() as watchers:

        def check() -> None:
            error = find_stall(beats, ranks.world_size, stall_seconds)
            if error:
                end_now(error)

        watchers.enter_context(repeating(beats.interval, check))
        if dist.is_torchelastic_launched():
            name = beats.name_of(ranks.rank)
            seconds = stall_seconds + _SENTINEL_DELAY_SECONDS
            show_life = watchers.enter_context(sentinel(seconds, _stopped(name, stall_seconds)))
            watchers.enter_context(repeating(beats.interval, show_life))
            watchers.enter_context(repeating(beats.interval, partial(_end_without_torchrun, os.getppid(), name)))
        yield


def _end_without_torchrun(torchrun_pid: int, name: str) -> None:
    """A torchrun that is killed leaves its ranks running. They would keep the run locked against the next attempt."""
    if os.getppid() != torchrun_pid:
        end_now(f"the torchrun that started {name} has ended; repeat the command to go on")


def collective_counter(groups: list[Any]) -> Callable[[], int]:
    """Return a function that counts the collectives that this rank has entered in these groups, FSDP's included."""
    # torch numbers them for its own diagnostics, and has no public way to ask.
    backends = [group._get_backend(device) for group in groups for device in group._device_types]
    return lambda: sum(backend._get_sequence_number_for_group() for backend in backends)
