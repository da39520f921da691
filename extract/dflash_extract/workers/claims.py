"""Who makes which shard. A worker claims the next free one when it is ready, so a slow worker just makes fewer.

Each shard has one key on the board, which is absent, holds a claim, or says that the shard is done. It only changes by
compare-and-set. So no worker hands shards out, and one that stops at any moment leaves nothing half claimed.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass

import torch.distributed as dist

from dflash_extract.workers.team import ShardWorkers
from dflash_shared.errors import DFlashError
from dflash_shared.store.layout import Shard
from dflash_shared.terminal import note

_FREE = ""  # what compare-and-set expects of a key that is absent
_DONE = "done"
_MAX_CLAIMS = 4  # of one shard; without a limit, workers that are merely slow would take it from each other for ever


class ClaimLost(Exception):
    """The shard has passed to another worker, while this one was stalled."""


@dataclass(frozen=True)
class Claim:
    """One worker's right to write one shard."""

    shard: Shard
    board: dist.Store
    key: str
    text: str  # what the key holds while the claim stands

    def require(self) -> None:
        if self.board.get(self.key).decode() != self.text:
            raise ClaimLost

    def fulfil(self) -> None:
        """Mark the shard as done, now that it is committed. If the claim is lost, that is left to the new owner."""
        self.board.compare_set(self.key, self.text, _DONE)


class ShardClaims:
    """One worker's view of the claims on a job's shards."""

    def __init__(self, team: ShardWorkers, shards: Sequence[Shard]) -> None:
        self._team = team
        self._board = team.board
        self._shards = shards
        self._next = 0  # every shard before this one has been claimed
        self._under_way: list[int] = []  # those of them that may not be done yet
        self._first_undone = 0
        self._stalled: set[int] = set()  # the other ranks that were stalled at the last look

    def take(self) -> Claim | None:
        """Claim a stalled worker's shard, or else the next free one. None means that there is neither."""
        self._look_for_stalls()
        return self._take_over() or self._take_free()

    def are_all_done(self) -> bool:
        for number in range(self._first_undone, len(self._shards)):
            if not self._board.check([_key(number)]) or self._board.get(_key(number)).decode() != _DONE:
                return False
            self._first_undone = number + 1
        return True

    def _look_for_stalls(self) -> None:
        stalled = set(self._team.stalled()) - {self._team.rank}
        if self._team.rank == 0:  # it also names those that hold no shard
            for rank in sorted(stalled - self._stalled):
                note(f"warning: {self._team.how_it_stalled(rank)}; going on without it")
            for rank in sorted(self._stalled - stalled):
                note(f"{self._team.heartbeats.name_of(rank)} is working again")
        self._stalled = stalled

    def _take_free(self) -> Claim | None:
        while self._next < len(self._shards):
            number = self._next
            self._next += 1
            self._under_way.append(number)
            claim = self._claim(number, _FREE, count=1)
            if claim:
                return claim
        return None

    def _take_over(self) -> Claim | None:
        if not self._under_way:
            return None
        values = self._board.multi_get([_key(number) for number in self._under_way])
        texts = {number: value.decode() for number, value in zip(self._under_way, values, strict=True)}
        self._under_way = [number for number, text in texts.items() if text != _DONE]
        for number in self._under_way:
            owner, count = json.loads(texts[number])
            if owner not in self._stalled:
                continue
            split, shard = self._shards[number]
            if count == _MAX_CLAIMS:
                raise DFlashError(
                    f"workers have stalled {count} times on {split} shard {shard}; "
                    "repeat the command with a higher --stall-seconds or lower --batch-tokens"
                )
            claim = self._claim(number, texts[number], count + 1)
            if claim:
                name = self._team.heartbeats.name_of(owner)
                note(f"{name} has stalled, so worker {self._team.rank} redoes its {split} shard {shard}")
                return claim
        return None

    def _claim(self, number: int, expected: str, count: int) -> Claim | None:
        text = json.dumps([self._team.rank, count])
        if self._board.compare_set(_key(number), expected, text).decode() != text:
            return None  # another worker was quicker
        return Claim(self._shards[number], self._board, _key(number), text)


def _key(number: int) -> str:
    return f"shard/{number}"
