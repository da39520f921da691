import random
from types import SimpleNamespace

import pytest
import torch.distributed as dist

from dflash_extract.workers.claims import ClaimLost, ShardClaims
from dflash_shared import DFlashError

SHARDS = [("train", number) for number in range(12)]


def workers_claims(count, stalled):
    heartbeats = SimpleNamespace(name_of=str)
    shared = {"board": dist.HashStore(), "stalled": lambda: stalled, "heartbeats": heartbeats, "how_it_stalled": str}
    return [ShardClaims(SimpleNamespace(rank=rank, **shared), SHARDS) for rank in range(count)]


def stands(claim):
    try:
        claim.require()
    except ClaimLost:
        return False
    return True


def test_a_slow_worker_keeps_only_the_shard_that_it_has():
    slow, quick = workers_claims(2, stalled=[])
    held = slow.take()
    made = []
    for claim in iter(quick.take, None):
        made.append(claim.shard)
        claim.fulfil()
    assert [held.shard, *made] == SHARDS
    assert not quick.are_all_done()
    held.fulfil()
    assert quick.are_all_done()


@pytest.mark.parametrize("seed", range(20))
def test_each_shard_has_one_owner_at_a_time_and_is_done_once(seed):
    generator = random.Random(seed)
    stalled = []
    workers = workers_claims(3, stalled)
    held = []
    done = []
    for turn in range(2000):
        if turn in (5, 12, 20):
            stalled[:] = [generator.randrange(3)]
        held += filter(None, [generator.choice(workers).take()])
        owned = [claim.shard for claim in held if stands(claim)]
        assert len(owned) == len(set(owned))
        if held and generator.random() < 0.4:
            claim = held.pop(generator.randrange(len(held)))
            done += [claim.shard] * stands(claim)
            claim.fulfil()
        assert workers[0].are_all_done() == (len(done) == len(SHARDS))
        if workers[0].are_all_done():
            break
    assert sorted(done) == SHARDS


def test_workers_do_not_take_a_shard_from_each_other_for_ever():
    workers = workers_claims(2, stalled=[0, 1])
    with pytest.raises(DFlashError, match=r"stalled 4 times on train shard .*--stall-seconds"):
        for worker in workers * 6:
            worker.take()
