"""Loading ahead in a thread."""

import threading

import pytest

from dflash_train.data.batches import prefetch


@pytest.mark.parametrize("depth", [0, 1, 3])
def test_the_prefetcher_reads_ahead_in_the_background_up_to_its_bound(depth):
    started = [threading.Event() for _ in range(20)]

    def load(step):
        started[step].set()
        return step * 2

    fetching = prefetch(load, range(20), depth)
    assert next(fetching).value == 0
    assert started[depth].wait(30)
    assert not started[depth + 1].wait(0.05)
    assert [each.value for each in fetching] == list(range(2, 40, 2))


def test_a_readers_error_surfaces_at_its_step_and_ends_the_thread():
    fetching = prefetch(lambda step: 1 / (2 - step), range(9), 4)
    assert [next(fetching).value, next(fetching).value] == [0.5, 1]
    with pytest.raises(ZeroDivisionError):
        next(fetching)
    for thread in threading.enumerate():
        if thread.name.startswith("prefetch"):
            thread.join(30)
            assert not thread.is_alive()


def test_a_stop_does_not_wait_for_a_read_that_gets_no_answer():
    asked = threading.Event()
    answered = threading.Event()
    loaded = []

    def load(step):
        if step == 1:
            asked.set()
            answered.wait(30)
        loaded.append(step)

    fetching = prefetch(load, range(9), 4)
    next(fetching)
    assert asked.wait(30)
    fetching.close()
    assert 1 not in loaded
    answered.set()


def test_steps_load_side_by_side_and_arrive_in_order():
    all_loading = threading.Barrier(4, timeout=30)

    def load(step):
        all_loading.wait()
        return step

    assert [each.value for each in prefetch(load, range(8), 4)] == list(range(8))
