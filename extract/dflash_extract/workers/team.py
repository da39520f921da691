"""Workers that know of each other's progress and death, through one of torch's key-value stores.

Rank 0 leads. It starts the others itself, or torchrun has started them, perhaps on other nodes.
"""

import json
import multiprocessing
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.process import BaseProcess
from typing import Any

import torch.distributed as dist

from dflash_shared.errors import DFlashError, reason
from dflash_shared.processes import end_with_parent, how_it_ended, started

_BEAT_SECONDS = 1.0
_SILENCE_SECONDS = 300.0  # after which a worker on another node is taken to be dead


class ShardWorkers:
    def __init__(self, board: dist.Store, rank: int, size: int, children: Sequence[BaseProcess] = ()) -> None:
        self.rank, self.size = rank, size
        self._board = board
        self._children = children
        self._heard: dict[int, tuple[int, float]] = {}

    def post(self, key: str, value: Any) -> None:
        self._board.set(key, json.dumps(value))

    def wait(self, key: str, meanwhile: Callable[[], None] = lambda: None) -> Any:
        while not self._board.check([key]):
            self.watch()
            meanwhile()
            time.sleep(0.1)
        return json.loads(self._board.get(key))

    def count(self, amount: int) -> int:
        """Add to the team's count of work done, and return it. Raises if a worker has failed."""
        self.watch()
        return self._board.add("count", amount)

    def watch(self) -> None:
        ended = {rank: child.exitcode for rank, child in enumerate(self._children, 1) if child.exitcode}
        if self._board.check(["failure"]):
            raise DFlashError(json.loads(self._board.get("failure")))
        for rank, status in ended.items():
            how = how_it_ended(status)
            raise DFlashError(
                f"worker {rank} {how}; repeat the command to go on, with fewer --workers if memory is short"
            )
        for rank in [0] if self.rank else range(1, self.size):
            beats, now = self._board.add(f"beats/{rank}", 0), time.monotonic()
            if self._heard.get(rank, (-1,))[0] != beats:
                self._heard[rank] = beats, now
            elif now - self._heard[rank][1] > _SILENCE_SECONDS and not self._board.check([f"done/{rank}"]):
                raise DFlashError(f"worker {rank} has gone silent; check its node, and repeat the command to go on")

    @contextmanager
    def member(self) -> Iterator["ShardWorkers"]:
        """Show the others that this worker is alive, and then how it ended."""
        stop = threading.Event()

        def beat() -> None:
            with suppress(RuntimeError):
                while not stop.wait(_BEAT_SECONDS):
                    self._board.add(f"beats/{self.rank}", 1)

        thread = threading.Thread(target=beat, daemon=True)
        thread.start()
        try:
            yield self
            self.post(f"done/{self.rank}", True)
        except dist.DistError:
            raise DFlashError("the other workers cannot be reached; check their nodes and repeat the command") from None
        except Exception as error:
            cause = str(error) if isinstance(error, DFlashError) else f"{type(error).__name__} ({reason(error)})"
            with suppress(RuntimeError):
                self._board.compare_set("failure", "", json.dumps(f"worker {self.rank}: {cause}"))
            raise
        finally:
            stop.set()
            thread.join()


def launched_workers() -> ShardWorkers:
    board, rank, size = next(dist.rendezvous("env://"))
    # torchrun's store outlives a restart of the workers.
    return ShardWorkers(
        dist.PrefixStore(f"dflash/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", board), rank, size
    )


@contextmanager
def local_workers(size: int, work: Callable[[ShardWorkers], None]) -> Iterator[ShardWorkers]:
    """Start ranks 1 and up on `work`, and yield rank 0. None of them outlives the block."""
    with tempfile.TemporaryDirectory(prefix="dflash-team-") as folder:
        file = os.path.join(folder, "board")
        board = dist.FileStore(file) if size > 1 else dist.HashStore()
        spawn = multiprocessing.get_context("spawn")  # a fork would inherit threads' locks and CUDA
        children = [spawn.Process(target=_child, args=(file, rank, size, work)) for rank in range(1, size)]
        with started(children), ShardWorkers(board, 0, size, children).member() as team:
            yield team


def _child(file: str, rank: int, size: int, work: Callable[[ShardWorkers], None]) -> None:
    end_with_parent()  # the store's lock dies with the leader, so writing on would not be safe
    with suppress(Exception), ShardWorkers(dist.FileStore(file), rank, size).member() as team:  # the leader reports it
        work(team)
        return
    os._exit(1)
