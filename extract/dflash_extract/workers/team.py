"""The workers that make a store's shards together, and how they learn of each other's progress and death.

Rank 0 leads. It starts the others itself, or torchrun has started them, perhaps on other nodes. They exchange no
tensors, so they need no process group: they read and write a *board*, which is one of torch's key-value stores.
"""

import json
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch.distributed as dist

from dflash_shared.errors import DFlashError, reason
from dflash_shared.processes import Children

_POLL_SECONDS = 0.1
_BEAT_SECONDS = 1.0
_SILENCE_SECONDS = 300.0  # after which a worker on another node is taken to be dead


@dataclass(frozen=True)
class _Heartbeat:
    """Another worker's count of beats, and when it was first seen by our own clock. Nodes' clocks may differ."""

    count: int
    seen_at: float


class ShardWorkers:
    """One worker's view of the team. `children` are ranks 1 and up, if this worker started them."""

    def __init__(self, board: dist.Store, rank: int, size: int, children: Children | None = None) -> None:
        self.rank = rank
        self.size = size
        self._board = board
        self._children = children or Children()
        self._heartbeats: dict[int, _Heartbeat] = {}

    def post(self, key: str, value: Any) -> None:
        """Put a JSON value on the board for the others to `wait` for."""
        self._board.set(key, json.dumps(value))

    def wait(self, key: str, meanwhile: Callable[[], None] = lambda: None) -> Any:
        """Return the value under `key` once it is posted. Raises if a worker fails first."""
        while not self._board.check([key]):
            self._raise_if_any_failed()
            meanwhile()
            time.sleep(_POLL_SECONDS)
        return json.loads(self._board.get(key))

    def count(self, amount: int) -> int:
        """Add to the team's count of work done, and return the total. Raises if a worker has failed."""
        self._raise_if_any_failed()
        return self._board.add("count", amount)

    @contextmanager
    def member(self) -> Iterator["ShardWorkers"]:
        """Show the others that this worker is alive during the block, and then whether it finished or failed."""
        stop = threading.Event()
        heart = threading.Thread(target=self._beat_until, args=(stop,), daemon=True)
        heart.start()
        try:
            yield self
            self.post(f"done/{self.rank}", True)
        except dist.DistError:
            raise DFlashError("the other workers cannot be reached; check their nodes and repeat the command") from None
        except Exception as error:
            self._post_failure(error)
            raise
        finally:
            stop.set()
            heart.join()

    def _beat_until(self, stop: threading.Event) -> None:
        with suppress(RuntimeError):  # the board has gone, which the main thread will find too
            while not stop.wait(_BEAT_SECONDS):
                self._board.add(f"beats/{self.rank}", 1)

    def _post_failure(self, error: Exception) -> None:
        cause = str(error) if isinstance(error, DFlashError) else f"{type(error).__name__} ({reason(error)})"
        with suppress(RuntimeError):
            # Only the first failure is kept, since it makes all the other workers fail too.
            self._board.compare_set("failure", "", json.dumps(f"worker {self.rank}: {cause}"))

    def _raise_if_any_failed(self) -> None:
        # A child posts its failure before it exits. So exits are collected first, and one with no post is a crash.
        self._children.wait(timeout=0)
        if self._board.check(["failure"]):
            raise DFlashError(json.loads(self._board.get("failure")))
        for rank, child in enumerate(self._children.started, start=1):
            if child.status:
                cure = "repeat the command to go on, with fewer --workers if memory is short"
                raise DFlashError(f"worker {rank} {child.how_it_ended()}; {cure}")

        # The leader listens to all the others, and they listen to the leader.
        listened_to = range(1, self.size) if self.rank == 0 else [0]
        for rank in listened_to:
            if self._seconds_of_silence(rank) > _SILENCE_SECONDS and not self._board.check([f"done/{rank}"]):
                raise DFlashError(f"worker {rank} has gone silent; check its node, and repeat the command to go on")

    def _seconds_of_silence(self, rank: int) -> float:
        count = self._board.add(f"beats/{rank}", 0)  # unlike `get`, this does not wait for the key to exist
        now = time.monotonic()
        if rank not in self._heartbeats or self._heartbeats[rank].count != count:
            self._heartbeats[rank] = _Heartbeat(count, now)
        return now - self._heartbeats[rank].seen_at


def launched_workers() -> ShardWorkers:
    """Join the team that torchrun has started, with torchrun's own store as the board."""
    store, rank, size = next(dist.rendezvous("env://"))
    # That store outlives a restart of the workers, so each attempt has keys of its own.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
    return ShardWorkers(dist.PrefixStore(f"dflash/{attempt}", store), rank, size)


@contextmanager
def local_workers(size: int, work: Callable[[ShardWorkers], None]) -> Iterator[ShardWorkers]:
    """Start ranks 1 and up on `work`, and yield rank 0.

    None of them outlives the block or this process. The store's lock dies with the leader, so it would not be
    safe for them to write on.
    """
    with tempfile.TemporaryDirectory(prefix="dflash-team-") as folder, Children() as children:
        board_file = os.path.join(folder, "board")
        board = dist.FileStore(board_file) if size > 1 else dist.HashStore()
        for rank in range(1, size):
            children.start(partial(_work_as_rank, rank, size, board_file, work))
        with ShardWorkers(board, 0, size, children).member() as team:
            yield team


def _work_as_rank(rank: int, size: int, board_file: str, work: Callable[[ShardWorkers], None]) -> None:
    team = ShardWorkers(dist.FileStore(board_file), rank, size)
    try:
        with team.member():
            work(team)
    except Exception:
        os._exit(1)  # with no traceback: the error is on the board, and the leader reports it
