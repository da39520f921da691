import subprocess
import sys
from unittest import mock

import pytest

from dflash_shared.storage import retry

ENDS_DURING_AN_OUTAGE = """
from concurrent.futures import ThreadPoolExecutor
from dflash_shared.storage.retry import with_retries

ThreadPoolExecutor().submit(with_retries, lambda: 1 / 0, lambda error: 3600, str)
"""


def test_a_thread_that_waits_does_not_keep_an_ended_program_alive():
    assert subprocess.run([sys.executable, "-c", ENDS_DURING_AN_OUTAGE], timeout=120).returncode == 0


@pytest.mark.parametrize("limit", [1, 2, 3])
def test_the_first_attempt_counts_towards_the_limit(limit):
    attempt = mock.Mock(side_effect=ConnectionError)
    with pytest.raises(ConnectionError):
        retry.with_retries(attempt, lambda error: 3600, str, max_attempts=limit)
    assert attempt.call_count == limit


def test_a_permanent_error_ends_the_wait():
    was_waiting = []
    errors = iter([ConnectionError(), ConnectionError(), KeyError()])

    def attempt():
        was_waiting.append(retry.is_waiting())
        raise next(errors)

    with pytest.raises(KeyError):
        retry.with_retries(attempt, lambda error: 3600 if isinstance(error, ConnectionError) else 0, str)
    assert was_waiting == [False, True, True] and not retry.is_waiting()
