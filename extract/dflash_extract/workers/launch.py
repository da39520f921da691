"""Forming a team of workers. The leader starts the others itself, or torchrun has started them on any nodes."""

import os
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial

import torch.distributed as dist

from dflash_extract.workers.team import ShardWorkers
from dflash_shared.errors import DFlashError
from dflash_shared.heartbeats import START_SECONDS, repeating
from dflash_shared.processes import Children, launched_rank

_WELCOME_SECONDS = 0.5  # between the leader's looks for followers that have arrived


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
            _fresh_board(dist.PrefixStore("dflash", store), rank, size) as board,
            ShardWorkers(board, rank, size, stall_seconds).member() as team,
        ):
            yield team
            team.leave()
    except dist.DistError:
        raise DFlashError("the other workers cannot be reached; check their nodes and repeat the command") from None


@contextmanager
def _fresh_board(store: dist.Store, rank: int, size: int) -> Iterator[dist.Store]:
    """Agree on a part of torchrun's store that no earlier attempt has written to.

    That store outlives a restart of the workers, and the nodes need not count the same number of restarts. So the
    leader picks a random prefix, and tells it to each follower under a key that the follower has picked at random.
    """
    own_word = uuid.uuid4().hex
    if rank > 0:
        store.set(f"arrived/{rank}", own_word)
        yield dist.PrefixStore(store.get(f"welcome/{own_word}").decode(), store)
        return

    keys = [f"arrived/{follower}" for follower in range(1, size)]
    for key in keys:
        store.compare_set(key, "", "nobody")  # reading a key would wait for it to exist
    welcomed: set[bytes] = set()

    def welcome() -> None:
        with suppress(RuntimeError):  # the store has gone, which the main thread will find too
            for word in set(store.multi_get(keys)) - welcomed:
                store.set(f"welcome/{word.decode()}", own_word)
                welcomed.add(word)

    welcome()
    with repeating(_WELCOME_SECONDS, welcome):
        yield dist.PrefixStore(own_word, store)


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
