"""The workers that make a store's shards together, and how they learn of each other's progress and failure.

Rank 0 leads. They exchange no tensors, so they need no process group: they read and write a *board*, which is one of
torch's key-value stores. `launch` starts or joins a team.
"""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch.distributed as dist

from dflash_shared.errors import DFlashError, reason
from dflash_shared.heartbeats import Heartbeats
from dflash_shared.processes import Children

POLL_SECONDS = 0.1
LAST_CHANCE_SECONDS = 30.0  # for a stalled worker to wake, once nothing can go on without it
STUCK = "stuck"  # in its heartbeat, the status of a worker that runs and yet makes no progress


class ShardWorkers:
    """One worker's view of the team. `children` are ranks 1 and up, if this worker started them."""

    def __init__(
        self, board: dist.Store, rank: int, size: int, stall_seconds: float, children: Children | None = None
    ) -> None:
        self.board = board
        self.rank = rank
        self.size = size
        self.stall_seconds = stall_seconds
        self.heartbeats = Heartbeats(board, rank, size, stall_seconds)
        self._children = children or Children()

    def post(self, key: str, value: Any = True) -> None:
        """Put a JSON value on the board for the others to `wait` for."""
        self.board.set(key, json.dumps(value))

    def wait(self, key: str, poster: int, cure: str = "check its node, and repeat the command to go on") -> Any:
        """Return the value under `key` once rank `poster` has posted it. Raises if that stalls, or a worker fails."""
        stalled_seconds = 0.0
        while not self.board.check([key]):
            self.raise_if_any_failed()
            time.sleep(POLL_SECONDS)
            stalled_seconds = stalled_seconds + POLL_SECONDS if poster in self.heartbeats.silent() else 0.0
            if stalled_seconds > LAST_CHANCE_SECONDS:
                raise DFlashError(f"{self.how_it_stalled(poster)}; {cure}")
        return json.loads(self.board.get(key))

    def count(self, amount: int) -> int:
        """Add to the team's count of work done, and return the total."""
        return self.board.add("count", amount)

    def stalled(self) -> list[int]:
        """Return the ranks that have made no progress for `stall_seconds`, being either silent or stuck."""
        silent = self.heartbeats.silent()
        return [rank for rank in range(self.size) if rank in silent or self.heartbeats.status_of(rank) == STUCK]

    def how_it_stalled(self, rank: int) -> str:
        return f"{self.heartbeats.name_of(rank)} has made no progress for --stall-seconds {self.stall_seconds:g}"

    def raise_if_any_failed(self) -> None:
        # A child posts its failure before it exits. So exits are collected first, and one with no post is a crash.
        self._children.wait(timeout=0)
        if self.board.check(["failure"]):
            raise DFlashError(json.loads(self.board.get("failure")))
        for rank, child in enumerate(self._children.started, start=1):
            if child.status:
                cure = "repeat the command to go on, with fewer --workers if memory is short"
                raise DFlashError(f"worker {rank} {child.how_it_ended()}; {cure}")

    def leave(self) -> None:
        """Wait until the whole team can end. Under torchrun, every worker that has not failed must call this last.

        Once a node's workers have all ended, its agent waits only 300 seconds for the other nodes. Then it ends, and
        if it hosts the board, so does the job. A worker that cannot come ends all the others with an error, since only
        a failure makes torchrun end a worker.
        """
        if self.rank > 0:
            self.post(f"ready/{self.rank}")
            self.wait("finished", poster=0)
            self.post(f"left/{self.rank}")
            return
        cure = "the work was finished without it, so only check its node"
        followers = range(1, self.size)
        for rank in followers:
            self.wait(f"ready/{rank}", rank, cure)
        self.post("finished")
        for rank in followers:  # the board may be in this process, and must last until they have read that
            self.wait(f"left/{rank}", rank, cure)

    @contextmanager
    def member(self) -> Iterator["ShardWorkers"]:
        """Show the others that this worker is alive during the block, and tell them if it fails."""
        with self.heartbeats.beating():
            try:
                yield self
            except Exception as error:
                self._post_failure(error)
                raise

    def _post_failure(self, error: Exception) -> None:
        cause = str(error) if isinstance(error, DFlashError) else f"{type(error).__name__} ({reason(error)})"
        with suppress(RuntimeError):
            # Only the first failure is kept, since it makes all the other workers fail too.
            self.board.compare_set("failure", "", json.dumps(f"worker {self.rank}: {cause}"))
