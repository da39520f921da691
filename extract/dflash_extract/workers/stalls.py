"""Watching a worker from a thread of its own, which goes on when the main thread hangs in the device.

A worker is *stalled* if it is silent (see `dflash_shared.heartbeats`), or if it is *stuck*: it holds a shard and has
finished no batch for `--stall-seconds`. Loading the target does not count, and neither does waiting for S3, which
ends by itself. The others take over a stalled worker's shards. If it wakes, it drops them and goes on with new ones.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch.distributed as dist

from dflash_extract.workers.claims import ShardClaims
from dflash_extract.workers.team import LAST_CHANCE_SECONDS, STUCK, ShardWorkers
from dflash_shared.errors import DFlashError
from dflash_shared.heartbeats import repeating
from dflash_shared.processes import end_now, launched_rank

_LINGERING_SECONDS = 2.0  # a follower that has not noticed the job's end by then is still loading, or stuck
_COMPILING = 6  # a first batch that is compiled may take this many times --stall-seconds
_LOADING_SECONDS = 600.0  # how much longer the job's end waits for a leader that is still loading


class StallWatch:
    """Finds out whether this worker is stuck, and ends the process if nothing else can.

    `finish` completes the store. It is for the leader, in case its main thread never comes back to do that.
    """

    def __init__(self, team: ShardWorkers, claims: ShardClaims, finish: Callable[[], None] = lambda: None) -> None:
        self._team = team
        self._claims = claims
        self._finish = finish
        self._interval = team.heartbeats.interval
        self._has_shards = False
        self._is_compiling = False
        self._threads_using_s3: set[int] = set()
        self._seconds_without_progress = 0.0
        self._seconds_since_all_done = 0.0

    def watching(self) -> AbstractContextManager[None]:
        return repeating(self._interval, self._look)

    @contextmanager
    def holding_shards(self) -> Iterator[None]:
        """Within the block, `batch_finished` must be called every `--stall-seconds`."""
        self._has_shards = True
        try:
            yield
        finally:
            self._has_shards = False
            self._progressed()

    @contextmanager
    def using_s3(self) -> Iterator[None]:
        """Time within the block counts as progress."""
        self._threads_using_s3.add(threading.get_ident())
        try:
            yield
        finally:
            self._threads_using_s3.discard(threading.get_ident())

    def allow_for_compiling(self) -> None:
        """Give the next batch longer."""
        self._is_compiling = True

    def batch_finished(self) -> None:
        self._is_compiling = False
        self._progressed()

    def _progressed(self) -> None:
        self._seconds_without_progress = 0.0

    def _look(self) -> None:
        if self._has_shards and not self._threads_using_s3:
            self._seconds_without_progress += self._interval
        else:
            self._progressed()
        patience = _COMPILING if self._is_compiling else 1
        is_stuck = self._seconds_without_progress > patience * self._team.stall_seconds
        self._team.heartbeats.status = STUCK if is_stuck else None

        try:
            if self._claims.are_all_done():
                self._seconds_since_all_done += self._interval
                self._end_if_left_behind(is_stuck)
            elif is_stuck and len(self._team.stalled()) == self._team.size:
                raise DFlashError(
                    f"{self._team.how_it_stalled(self._team.rank)}, and no other worker can take over; "
                    "check its device, and repeat the command, with a higher --stall-seconds if it was only slow"
                )
        except DFlashError as error:
            end_now(str(error))
        except dist.DistError:
            pass  # the board has gone, which the heartbeats will report

    def _end_if_left_behind(self, is_stuck: bool) -> None:
        """All shards are done. If the main thread does not come to end this worker's part, do that in its place."""
        team = self._team
        if team.rank > 0:
            if self._seconds_since_all_done > _LINGERING_SECONDS:
                _, world_size = launched_rank()
                if world_size > 1:
                    team.leave()
                end_now()
            return
        patience = LAST_CHANCE_SECONDS if is_stuck else team.stall_seconds + _LOADING_SECONDS
        if self._seconds_since_all_done > patience:
            self._finish()
            raise DFlashError(f"{team.how_it_stalled(0)}; the store was finished without it, so only check its device")
