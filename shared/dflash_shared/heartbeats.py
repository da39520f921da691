"""Noticing that another process of the same job has stopped, on this node or on any other.

Each process has a thread that posts a beat, about once a second, on a *board*: one of torch's key-value stores. A beat
says only that the process runs. It goes on through a slow load or an outage, and ends with SIGSTOP or a lost node.
What else the others should know, such as that a GPU is stuck, goes with the beat as its `status`.

Time is counted in this process's own turns, and never read from a clock. So nodes' clocks may differ, and a job that
was suspended as a whole blames nobody when it wakes.
"""

import json
import os
import socket
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch.distributed as dist

from dflash_shared.processes import end_now

_LONGEST_INTERVAL = 1.0  # seconds between beats
_BEATS_MISSED = 10  # at the least, before a process counts as silent
_WELCOME_SECONDS = 0.5  # between the looks of rank 0 for others that have arrived
START_SECONDS = 300.0  # allowed for a first beat, since imports from a network disk can take minutes


class _Beat(NamedTuple):
    number: int
    place: str
    status: Any


@dataclass
class _Peer:
    beat: _Beat | None = None  # its latest
    quiet_seconds: float = 0.0


class Heartbeats:
    """One process's beats, and its view of everyone's. Both are kept up within `beating`."""

    def __init__(self, board: dist.Store, rank: int, size: int, stall_seconds: float) -> None:
        self.status: Any = None  # any JSON value, which the next beat carries
        self.interval = min(_LONGEST_INTERVAL, stall_seconds / _BEATS_MISSED)
        self._board = board
        self._rank = rank
        self._stall_seconds = stall_seconds
        self._keys = [f"beat/{peer}" for peer in range(size)]
        self._peers = [_Peer() for _ in range(size)]
        self._beats_sent = 0
        self._seconds_cut_off = 0.0

    @contextmanager
    def beating(self) -> Iterator[None]:
        """Beat and listen during the block. If the board stops answering, this ends the process."""
        # A call to a board whose host has frozen never returns, so that is watched from a thread of its own.
        with repeating(self.interval, self._end_if_cut_off):
            for key in self._keys:
                self._board.compare_set(key, "", "null")  # reading a key would wait for it to exist
            self._exchange()
            with repeating(self.interval, self._exchange):
                yield

    def silent(self) -> list[int]:
        """Return the ranks that have not beaten for `stall_seconds`. One that beats again leaves the list."""
        return [rank for rank, peer in enumerate(self._peers) if peer.quiet_seconds > self._patience_with(peer)]

    def quiet_seconds(self, rank: int) -> float:
        """Return the time since a rank's latest beat."""
        return self._peers[rank].quiet_seconds

    def status_of(self, rank: int) -> Any:
        """Return the status in a rank's latest beat, or None before its first."""
        beat = self._peers[rank].beat
        return beat.status if beat else None

    def name_of(self, rank: int) -> str:
        """Name a rank so that the user can find it, as in `worker 3 (process 4711 on node-b)`."""
        beat = self._peers[rank].beat
        return f"worker {rank} ({beat.place})" if beat else f"worker {rank}"

    def _patience_with(self, peer: _Peer) -> float:
        return self._stall_seconds if peer.beat else max(self._stall_seconds, START_SECONDS)

    def _exchange(self) -> None:
        self._beats_sent += 1
        own_beat = _Beat(self._beats_sent, f"process {os.getpid()} on {socket.gethostname()}", self.status)
        with suppress(RuntimeError):  # the board has gone, which cuts this process off unless it ends first
            self._board.set(self._keys[self._rank], json.dumps(own_beat))
            for peer, text in zip(self._peers, self._board.multi_get(self._keys), strict=True):
                fields = json.loads(text)
                beat = _Beat(*fields) if fields else None
                peer.quiet_seconds = peer.quiet_seconds + self.interval if beat == peer.beat else 0.0
                peer.beat = beat
            self._seconds_cut_off = 0.0

    def _end_if_cut_off(self) -> None:
        self._seconds_cut_off += self.interval
        if self._seconds_cut_off > self._stall_seconds:
            end_now(
                f"{self.name_of(self._rank)} has not reached the others for --stall-seconds {self._stall_seconds:g}; "
                f"check the node of {self.name_of(0)}, and repeat the command to go on"
            )


@contextmanager
def fresh_prefix(store: dist.Store, rank: int, size: int) -> Iterator[str]:
    """Agree on a prefix for keys in torchrun's store, under which no earlier attempt has written.

    That store outlives a restart of the ranks, and the nodes need not count the same number of restarts. So rank 0
    picks a random prefix, and tells it to each other rank under a key that this one has picked at random.
    """
    own_word = uuid.uuid4().hex
    if rank > 0:
        store.set(f"dflash/arrived/{rank}", own_word)
        yield store.get(f"dflash/welcome/{own_word}").decode()
        return

    keys = [f"dflash/arrived/{other}" for other in range(1, size)]
    for key in keys:
        store.compare_set(key, "", "nobody")  # reading a key would wait for it to exist
    welcomed: set[bytes] = set()

    def welcome() -> None:
        with suppress(RuntimeError):  # the store has gone, which the main thread will find too
            for word in set(store.multi_get(keys)) - welcomed:
                store.set(f"dflash/welcome/{word.decode()}", own_word)
                welcomed.add(word)

    welcome()
    with repeating(_WELCOME_SECONDS, welcome):
        yield own_word


@contextmanager
def repeating(seconds: float, action: Callable[[], object]) -> Iterator[None]:
    """During the block, call `action` in a thread, with a pause of `seconds` before each call."""
    stop = threading.Event()

    def repeat() -> None:
        while not stop.wait(seconds):
            action()

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
