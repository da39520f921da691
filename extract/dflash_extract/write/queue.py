"""Handing shards to workers. Each takes the next one when it is ready, so a slow worker simply writes fewer.

The workers exchange no tensors and need no process group, only counters in one of torch's key-value stores.
"""

import time
from collections.abc import Callable, Iterator, Sequence

import torch.distributed as dist

from dflash_extract.engines.runner import Runner
from dflash_extract.settings import ExtractSettings
from dflash_extract.write.shards import ShardMaker
from dflash_shared.processes import WorkerLost, worker_name
from dflash_shared.store.layout import Shard
from dflash_shared.store.part import Part
from dflash_shared.timeouts import SLOW, Watchdog, allowing_for_s3, stalled

_POLL_SECONDS = 0.1


class ShardQueue:
    """The shards of a job, shared by all workers with the same `kv_store`."""

    def __init__(self, kv_store: dist.Store, shards: Sequence[Shard], settings: ExtractSettings) -> None:
        self._kv_store = kv_store
        self._shards = shards
        self._batch_tokens = settings.batch_tokens
        self._stall_seconds = allowing_for_s3(settings.stall_seconds, [settings.store])
        self._longest_batch_seconds = self._stall_seconds

    def write_shards(self, rank: int, target: Runner, part: Part, show: Callable[[int], None] = lambda _: None) -> None:
        """Write shards until none is left to take. `show` gets the count of all workers' tokens after each batch."""
        if target.is_compiled:
            self._longest_batch_seconds = SLOW * self._stall_seconds  # the first one
        timeout = stalled(worker_name(rank), "extracting", self._stall_seconds)
        watchdog = Watchdog()
        watchdog.set(self._longest_batch_seconds, timeout)

        def batch_done(tokens: int) -> None:
            watchdog.set(self._stall_seconds, timeout)
            show(self._kv_store.add("tokens", tokens))

        self._kv_store.set(f"writing/{rank}", worker_name(rank))
        with watchdog.running():
            ShardMaker(target, part, self._batch_tokens, batch_done).fill(self._take())
        self._kv_store.set(f"writing/{rank}", "")

    def _take(self) -> Iterator[Shard]:
        while (taken := self._kv_store.add("taken", 1)) <= len(self._shards):
            yield self._shards[taken - 1]

    def wait_for_others(self, worker_count: int, show: Callable[[int], None]) -> WorkerLost | None:
        """Wait for the workers that are still writing. If none of them finishes a batch in time, return that error."""
        last_tokens = 0
        idle_seconds = 0.0
        while names := self._writing(worker_count):
            if idle_seconds > self._longest_batch_seconds:
                return stalled(" and ".join(names), "extracting", self._stall_seconds)
            time.sleep(_POLL_SECONDS)
            tokens = self._kv_store.add("tokens", 0)
            idle_seconds = idle_seconds + _POLL_SECONDS if tokens == last_tokens else 0.0
            last_tokens = tokens
            show(tokens)
        show(self._kv_store.add("tokens", 0))
        return None

    def _writing(self, worker_count: int) -> list[str]:
        keys = [f"writing/{rank}" for rank in range(worker_count)]
        names = [self._kv_store.get(key).decode() for key in keys if self._kv_store.check([key])]
        return [name for name in names if name]
