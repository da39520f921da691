"""Forming a team of workers. The leader starts the others itself, or torchrun has started them on any nodes."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial

import torch.distributed as dist

from dflash_extract.workers.team import ShardWorkers
from dflash_shared.errors import DFlashError
from dflash_shared.heartbeats import START_SECONDS, fresh_prefix
from dflash_shared.processes import Children, launched_rank


@contextmanager
def torchrun_team(stall_seconds: float) -> Iterator[ShardWorkers | None]:
    """Be one of the workers that torchrun has started, which all end together. Yields None if this process is alone."""
    _, world_size = launched_rank()
    if world_size == 1:
        yield None
        return
    try:
        timeout = timedelta(seconds=max(START_SECONDS, stall_seconds))
        store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
        with (
            fresh_prefix(store, rank, size) as prefix,
            ShardWorkers(dist.PrefixStore(prefix, store), rank, size, stall_seconds).member() as team,
        ):
            yield team
            team.leave()
    except dist.DistError:
        raise DFlashError("the other workers cannot be reached; check their nodes and repeat the command") from None


@contextmanager
def local_team(size: int, stall_seconds: float, work: Callable[[ShardWorkers], None]) -> Iterator[ShardWorkers]:
    """Start ranks 1 and up on `work`, and yield rank 0.

    None of them outlives the block or this process. The store's lock dies with the leader, so it would not be
    safe for them to write on.
    """
    with tempfile.TemporaryDirectory(prefix="dflash-team-") as folder, Children() as children:
        board_file = os.path.join(folder, "board")
        board = dist.FileStore(board_file) if size > 1 else dist.HashStore()
        for rank in range(1, size):
            children.start(partial(_work_as_rank, board_file, rank, size, stall_seconds, work))
        with ShardWorkers(board, 0, size, stall_seconds, children).member() as team:
            yield team


def _work_as_rank(
    board_file: str, rank: int, size: int, stall_seconds: float, work: Callable[[ShardWorkers], None]
) -> None:
    try:
        with ShardWorkers(dist.FileStore(board_file), rank, size, stall_seconds).member() as team:
            work(team)
    except Exception:
        os._exit(1)  # with no traceback: the error is on the board, and the leader reports it
