import subprocess
import sys

ENDS_DURING_AN_OUTAGE = """
from concurrent.futures import ThreadPoolExecutor
from dflash_shared.storage.outage import Patience, outlast

ThreadPoolExecutor().submit(outlast, lambda: 1 / 0, "a server", lambda error: Patience(3600, "down"))
"""


def test_a_thread_that_waits_does_not_keep_an_ended_program_alive():
    assert subprocess.run([sys.executable, "-c", ENDS_DURING_AN_OUTAGE], timeout=120).returncode == 0
