"""The worker's side of vLLM: spawning its ranks, sending them batches, and noticing that one has died.

The worker starts the ranks as torchrun would, for vLLM's `external_launcher`. So they listen only on loopback and end
with the worker, and vLLM's output, settings and crashes stay out of the process that writes the store.
"""

import inspect
import math
import multiprocessing
import os
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.connection import wait
from typing import IO, Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import rebuild_cuda_tensor, reduce_tensor

from dflash_extract.engines.vllm.rank import LOG_FIX, Prediction
from dflash_shared.elastic import LOOPBACK, loopback_store
from dflash_shared.errors import DFlashError, accessing, reason
from dflash_shared.processes import how_it_ended
from dflash_shared.terminal import printable

_RANK_PROGRAM = "import sys; from dflash_extract.engines.vllm.rank import serve; serve(*map(int, sys.argv[1:]))"


class SharedBuffer:
    """The `tensor` in which rank 0 leaves a batch's states. `open` can be sent to that rank, and maps it there.

    On a GPU it is shared by CUDA IPC, so the states never leave the device. On a CPU it is a temporary file with no
    name, since /dev/shm is small in a container.
    """

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
        if device.type == "cuda":
            self.tensor = torch.empty(shape, dtype=dtype, device=device)
            _, handle = reduce_tensor(self.tensor)
            named = inspect.signature(rebuild_cuda_tensor).bind(*handle).arguments
            named["storage_device"] = 0  # the ranks see only their own GPUs, and this is the first
            self.open = partial(rebuild_cuda_tensor, **named)
            return
        with accessing("write", "the temporary folder, TMPDIR"):
            self._file = tempfile.TemporaryFile()  # noqa: SIM115 (it closes with this object)
            # Allocating it finds a full disk now. A write through the mapping would crash vLLM.
            os.posix_fallocate(self._file.fileno(), 0, math.prod(shape) * dtype.itemsize)
        self.open = partial(_map_file, f"/proc/{os.getpid()}/fd/{self._file.fileno()}", shape, dtype)
        self.tensor = self.open()


def _map_file(path: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.from_file(path, shared=True, size=math.prod(shape), dtype=dtype).view(shape)


class Engine:
    """One copy of the target in vLLM, with a rank on each device. It stops when this object is dropped."""

    def __init__(self, arguments: dict[str, Any], devices: Sequence[torch.device], buffer: SharedBuffer) -> None:
        self._buffer = buffer
        self._store = loopback_store()
        self._ranks = [_Rank(rank_variables(rank, devices, self._store.port)) for rank in range(len(devices))]
        self.stop = weakref.finalize(self, _stop, self._ranks)
        threads = max(1, torch.get_num_threads() // len(devices))
        for number, rank in enumerate(self._ranks):
            rank.send(arguments, devices[0].type, threads, buffer.open if number == 0 else None)
        self._replies()

    def prefill(
        self, documents: Sequence[Tensor], prompts: list[dict[str, Any]] | None = None, *, predict: bool
    ) -> tuple[Tensor, list[Prediction]]:
        """Return the states `[layers + 1, tokens, hidden]`, which hold until the next call, and any predictions.

        prompts: the documents as vLLM takes them, if they have images.
        """
        prompts = prompts or [{"prompt_token_ids": tokens.tolist()} for tokens in documents]
        lengths = list(map(len, documents))
        for rank in self._ranks:
            rank.send(prompts, lengths, predict)
        return self._buffer.tensor[:, : sum(lengths)], self._replies()[0]

    def _replies(self) -> list[Any]:
        """Wait for one reply from each rank. If one fails, all are stopped, since the others would wait for it."""
        replies: dict[_Rank, Any] = {}
        while waiting := [rank for rank in self._ranks if rank not in replies]:
            # A rank's own children may keep its connection open, so its exit is polled for.
            wait([rank.connection for rank in waiting], timeout=0.2)
            for rank in waiting:
                try:
                    if rank.connection.poll():
                        replies[rank] = rank.connection.recv()
                except (EOFError, ConnectionError):
                    rank.process.wait()  # freeing a GPU keeps it alive a while longer
            # The others may have failed only because one has crashed, so a crash comes first.
            errors = [rank.crash_error() for rank in self._ranks if rank.process.poll() is not None]
            errors += [reply for reply in replies.values() if isinstance(reply, DFlashError)]
            if errors:
                self.stop()
                raise errors[0]
        return [replies[rank] for rank in self._ranks]


class _Rank:
    """A new interpreter that runs `rank.serve` with these environment variables, and a thread that reads its output."""

    def __init__(self, variables: dict[str, str]) -> None:
        self.connection, theirs = multiprocessing.Pipe()
        with theirs:
            self.process = subprocess.Popen(
                # Without -P, a file such as signal.py in the working folder would replace Python's own.
                [sys.executable, "-P", "-c", _RANK_PROGRAM, str(theirs.fileno()), str(os.getpid())],
                env=os.environ | variables | {"PYTHONPATH": os.pathsep.join(sys.path)},
                pass_fds=[theirs.fileno()],
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
            )
        self._last_line = ""
        self._log_reader = threading.Thread(target=self._read_log, args=[self.process.stdout], daemon=True)
        self._log_reader.start()

    def send(self, *message: Any) -> None:
        with suppress(ConnectionError):  # the rank has died, and `Engine._replies` will say how
            self.connection.send(message)

    def _read_log(self, log: IO[str]) -> None:
        """vLLM logs hundreds of lines, so they are shown only to a user who has asked for them."""
        with log:
            for line in log:
                self._last_line = line.rstrip()
                if "VLLM_LOGGING_LEVEL" in os.environ:
                    print(printable(self._last_line), file=sys.stderr, flush=True)

    def crash_error(self) -> DFlashError:
        self._log_reader.join(timeout=1)
        last_words = f" after printing `{reason(RuntimeError(self._last_line))}`" if self._last_line else ""
        return DFlashError(f"vLLM {how_it_ended(self.process.returncode)}{last_words}; check free memory, {LOG_FIX}")


def _stop(ranks: list[_Rank]) -> None:
    for rank in ranks:
        rank.process.kill()  # it has nothing to save
        rank.process.wait()


def rank_variables(rank: int, devices: Sequence[torch.device], port: int) -> dict[str, str]:
    """The environment of one rank. It replaces what a torchrun around the worker has set."""
    # All ranks are on this machine, and none needs the network. The user's own variables override these.
    defaults = {"VLLM_HOST_IP": LOOPBACK, "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1"}
    variables = {name: os.environ.get(name, value) for name, value in defaults.items()}
    variables |= {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(len(devices)),
        "LOCAL_WORLD_SIZE": str(len(devices)),
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": str(port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",  # the worker hosts the ranks' TCPStore, so no port must be guessed
        "VLLM_RPC_BASE_PATH": "@dflash",  # sockets in Linux's abstract namespace, which leave no file after a crash
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1",  # the token after the longest document is sampled, but never run
    }
    if devices[0].type == "cuda":  # torch numbers the GPUs within those that the user has made visible
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        names = [visible.split(",")[device.index].strip() if visible else str(device.index) for device in devices]
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(names)
    return variables
