"""For child processes of tests. It imports little, so that they start quickly."""

import os
import signal
import socket
import sys
import time
from pathlib import Path

BIN = Path(sys.executable).parent


def run_command(words):
    from dflash_train.cli import app

    app(words)


def second_worker_dies(group, _):
    """Its connections close a while before it is gone, as when a process has a GPU to let go of."""
    import psutil

    group.share_out([0, 1], list)  # both have joined
    if group.rank == 1:
        for connection in psutil.Process().net_connections():
            if connection.raddr:
                socket.socket(fileno=os.dup(connection.fd)).shutdown(socket.SHUT_RDWR)
        time.sleep(1)
        os.kill(os.getpid(), signal.SIGKILL)
    group.share_out([0, 1], list)
