"""Turning failures of NCCL and gloo into errors that tell a user what to do.

The library's whole message is kept, because the cause is often in its last line. Most failures are not another
rank's fault: they come from a wrong network interface, a firewall, or no memory left for NCCL's own buffers.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

from dflash_shared.errors import DFlashError

_BACKEND = re.compile(r"gloo|nccl", re.IGNORECASE)
# NCCL's "remote process exited or there was a network error" is left out: it also says that of a peer never reached.
_CLOSED = re.compile(r"Connection (closed|reset) by (remote )?peer|Broken pipe")
_CHECK_NETWORK = "check that GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME name an interface that every worker can reach"


class ConnectionLost(DFlashError):
    """The other end hung up. If that worker has an error of its own, that one is the cause."""


@contextmanager
def connecting() -> Iterator[None]:
    """Explain a failure to set up a process group. Every error in this block is taken to be the back end's."""
    try:
        yield
    except (RuntimeError, ValueError) as error:
        raise _explained(error, "the workers could not connect") from None


@contextmanager
def exchanging() -> Iterator[None]:
    """Explain a failed collective in this block. Errors that do not come from the back end pass through."""
    try:
        yield
    except RuntimeError as error:
        # gloo raises a plain RuntimeError, which names its source file.
        is_from_backend = isinstance(error, dist.DistError) or _BACKEND.search(str(error))
        if not is_from_backend:
            raise
        raise _explained(error, "an exchange between the workers failed") from None


def _explained(error: Exception, what_failed: str) -> DFlashError:
    """Return an error with the back end's message on one line, and the cure that fits it."""
    message = " ".join(str(error).split())
    if "out of memory" in message:
        cure = "free the GPUs of other programs, lower --prefetch, or start anew with a lower --max-anchors"
        return DFlashError(f"{what_failed} for lack of memory ({message}); {cure}")
    if _CLOSED.search(message):
        cure = "look for an error in the other workers' output, then repeat the command"
        return ConnectionLost(f"the connection to another worker was closed ({message}); {cure}")
    if "nccl" in message.lower():
        return DFlashError(f"{what_failed} ({message}); set NCCL_DEBUG=INFO to learn more, and {_CHECK_NETWORK}")
    return DFlashError(f"{what_failed} ({message}); {_CHECK_NETWORK}, and that all of them are running")
