"""The worker's side of the engine: starting its processes, sending them batches, and noticing that one has died.

The worker starts vLLM's ranks as torchrun would. So they end with it as all its `Children` do, and vLLM's output,
settings and crashes stay out of the process that writes the store.
"""

import multiprocessing
import os
import signal
import socket
import sys
import time
import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
import torch.distributed as dist

from dflash_extract.target.vllm_engine.buffer import BufferHandle
from dflash_extract.target.vllm_engine.rank import LOG_CURE, Order, Prediction, serve
from dflash_shared.errors import DFlashError, reason
from dflash_shared.processes import Child, Children
from dflash_shared.terminal import printable

_LOOPBACK = "127.0.0.1"
_POLL_SECONDS = 0.2
_STOP_SECONDS = 20.0  # after which a rank that was asked to stop is killed
# All ranks are on this machine, and none needs the network. The user's own variables override these.
_DEFAULT_VARIABLES = {"VLLM_HOST_IP": _LOOPBACK, "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1"}


class Engine:
    """One copy of the target in vLLM, with a rank on each device. It stops when this object is dropped."""

    def __init__(self, arguments: dict[str, Any], devices: Sequence[torch.device], buffer: BufferHandle) -> None:
        self._rendezvous = _loopback_store()
        self._connections: list[Connection] = []
        self._children = Children()
        self.stop = weakref.finalize(self, _stop, self._children)
        try:
            for rank in range(len(devices)):
                self._start_rank(rank, arguments, devices, buffer if rank == 0 else None)
            self._replies()
        except Exception:
            self.stop()
            raise

    def prefill(self, order: Order) -> list[Prediction]:
        """Return once the documents' states are in the buffer."""
        for connection in self._connections:
            with suppress(ConnectionError):  # the rank has died, and `_replies` will say how
                connection.send(order)
        return self._replies()[0]

    def _start_rank(
        self, rank: int, arguments: dict[str, Any], devices: Sequence[torch.device], buffer: BufferHandle | None
    ) -> None:
        our_end, their_end = multiprocessing.Pipe()
        self._connections.append(our_end)
        descriptors = [their_end.fileno()]
        if buffer and buffer.descriptor is not None:
            descriptors.append(buffer.descriptor)
        with their_end:
            self._children.start(
                partial(serve, their_end.fileno(), arguments, devices[0].type, buffer),
                environment=rank_variables(rank, devices, self._rendezvous.port),
                threads=max(1, torch.get_num_threads() // len(devices)),
                on_line=_relay,
                descriptors=descriptors,
            )

    def _replies(self) -> list[Any]:
        """Wait for one reply from each rank. A rank that ends takes the others along, since they would wait for it."""
        replies: dict[Connection, Any] = {}
        while len(replies) < len(self._connections):
            awaited = [each for each in self._connections if each not in replies and not each.closed]
            outputs = [channel for child in self._children.started for channel in child.open_channels()]
            ready = wait(awaited + outputs, _POLL_SECONDS)
            for connection in set(awaited) & set(ready):
                try:
                    replies[connection] = connection.recv()
                except (EOFError, ConnectionError):
                    connection.close()
            self._raise_if_any_ended()
        return [replies[connection] for connection in self._connections]

    def _raise_if_any_ended(self) -> None:
        # A rank's own children may keep its output open, so its end is asked for and not waited for.
        ended = [child for child in self._children.started if child.process.poll() is not None]
        self._children.wait(timeout=0)
        if not ended:
            return
        # The others may have failed only because one has crashed, so a crash is the cause.
        crashed = [child for child in ended if child.error is None]
        error = _crash_error(crashed[0]) if crashed else self._children.errors[0]
        self.stop()
        raise error


def rank_variables(rank: int, devices: Sequence[torch.device], port: int) -> dict[str, str]:
    """The environment of one rank. It replaces what a torchrun around the worker has set."""
    variables = {name: os.environ.get(name, value) for name, value in _DEFAULT_VARIABLES.items()}
    variables |= {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(len(devices)),
        "LOCAL_WORLD_SIZE": str(len(devices)),
        "MASTER_ADDR": _LOOPBACK,
        "MASTER_PORT": str(port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",  # the worker hosts the ranks' store, so no port must be guessed
        "VLLM_RPC_BASE_PATH": "@dflash",  # sockets in Linux's abstract namespace, which leave no file after a crash
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1",  # the token after the longest document is sampled, but never run
    }
    if devices[0].type == "cuda":
        variables["CUDA_VISIBLE_DEVICES"] = _visible_names(devices)
    return variables


def _visible_names(devices: Sequence[torch.device]) -> str:
    """torch numbers the GPUs within those that the user has made visible."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return ",".join(str(device.index) for device in devices)
    names = visible.split(",")
    return ",".join(names[device.index].strip() for device in devices)


def _loopback_store() -> dist.TCPStore:
    """Given only an address, torch would listen on every interface."""
    listener = socket.create_server((_LOOPBACK, 0))
    _, port = listener.getsockname()
    return dist.TCPStore(_LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


def _relay(line: str) -> None:
    """vLLM logs hundreds of lines, so they are shown only to a user who has asked for them."""
    if "VLLM_LOGGING_LEVEL" in os.environ:
        print(printable(line), file=sys.stderr, flush=True)


def _crash_error(child: Child) -> DFlashError:
    child.status = child.process.returncode
    if child.status == -signal.SIGKILL:
        return DFlashError(
            f"vLLM {child.how_it_ended()}, as it is when the machine runs out of memory; "
            "repeat the command to go on, with fewer --workers or --batch-tokens if memory is short"
        )
    last_words = f" after printing `{reason(RuntimeError(child.last_line))}`" if child.last_line else ""
    return DFlashError(f"vLLM {child.how_it_ended()}{last_words}; {LOG_CURE}")


def _stop(children: Children) -> None:
    """Ask first. That spares the helper process that deletes a rank's shared memory when the rank has gone."""
    with children:
        children.ask_to_stop()
        deadline = time.monotonic() + _STOP_SECONDS
        while children.running() and time.monotonic() < deadline:
            children.wait(_POLL_SECONDS)
