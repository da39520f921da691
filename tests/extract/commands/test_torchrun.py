"""Two real torchrun agents, which stand for two nodes."""

import subprocess
import time

import psutil

from support.helpers import arguments, extract, snapshot
from support.processes import BIN, wait_until
from support.s3 import free_ports
from support.torchrun import torchrun

# The command, except that the leader waits for a file before it finishes the store.
_HELD_BACK = """
import pathlib, sys, time
from dflash_extract.cli import app
from dflash_extract.write import writer

def finish(*arguments, finish=writer.finish):
    while not pathlib.Path(sys.argv[1]).exists():
        time.sleep(0.01)
    finish(*arguments)

writer.finish = finish
app(sys.argv[2:])
"""


def test_no_node_ends_before_the_leader_has_finished_the_planned_store(store, store_flags, tmp_path):
    """A node whose workers have ended waits only 300 seconds at torchrun's exit barrier."""
    flags = store_flags | {"store": tmp_path / "s", "final_hidden": True, "device": "cpu"}
    extract("run", plan_only=True, **flags)
    (port,) = free_ports(1)
    command = arguments(BIN / "python", "-c", _HELD_BACK, tmp_path / "go", "run", **flags)
    agents = [subprocess.Popen(torchrun(port, 2, node) + command, stdout=subprocess.PIPE) for node in (0, 1)]
    try:
        records = len(list(store.path.glob("commits/*.json"))) - 1
        wait_until(lambda: len(list(tmp_path.glob("s/commits/*.json"))) == records, agents[0])
        time.sleep(4)  # in which a follower with nothing left to do would end
        [follower] = psutil.Process(agents[1].pid).children()
        assert follower.status() != psutil.STATUS_ZOMBIE
        (tmp_path / "go").touch()
        printed = b"".join(agent.communicate(timeout=120)[0] for agent in agents)
    finally:
        for agent in agents:
            agent.terminate()
            agent.wait()
    assert [agent.returncode for agent in agents] == [0, 0]
    assert printed.count(b"holds 40 documents") == 1
    assert snapshot(tmp_path / "s") == snapshot(store.path)
