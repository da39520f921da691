"""What a user is told when NCCL or gloo fails."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from dflash_shared import DFlashError
from dflash_train.runtime.exchange_errors import ConnectionLost, connecting, exchanging
from dflash_train.settings import TrainSettings
from dflash_train.training.step import Trainer
from dflash_train.training.train import train
from support.helpers import SMALL_DRAFTER

NCCL = "NCCL error in: /pytorch/torch/csrc/distributed/c10d/NCCLUtils.cpp:77, "
REMOTE = (
    f"{NCCL}remote process exited or there was a network error, NCCL version 2.26.2\nncclRemoteError: A call failed "
    "possibly due to a network error or a remote process exiting prematurely.\nLast error:\n"
)
NO_MEMORY = (
    f"{NCCL}unhandled cuda error (run with NCCL_DEBUG=INFO for details), NCCL version 2.26.2\n"
    "ncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\nCuda failure 2 'out of memory'"
)
NO_INTERFACE = (
    f"{NCCL}internal error - please report this issue to the NCCL developers, NCCL version 2.26.2\n"
    "ncclInternalError: Internal check failed.\nLast error:\nBootstrap : no socket interface found"
)
NEVER_REACHED = f"{REMOTE}socketPollConnect: connect returned Connection refused, exceeded error retry count (35)"
HUNG_UP = f"{REMOTE}socketProgress: Connection closed by remote peer node2<51159>"


def error_of_a_step_that_raises(error, store, out, monkeypatch):
    def step(*_):
        raise error

    monkeypatch.setattr(Trainer, "step", step)
    with pytest.raises(DFlashError) as raised:
        train(TrainSettings(store=store.path, out=out, steps=1, device="cpu", **SMALL_DRAFTER))
    return str(raised.value)


@pytest.mark.parametrize(
    ("text", "cure"),
    [
        pytest.param(NO_MEMORY, "--max-anchors", id="memory"),
        pytest.param(NO_INTERFACE, "NCCL_SOCKET_IFNAME", id="interface"),
        pytest.param(NEVER_REACHED, "NCCL_SOCKET_IFNAME", id="firewall"),
        pytest.param(HUNG_UP, "the other workers' output", id="peer"),
    ],
)
def test_nccls_message_is_kept_whole_and_a_peer_is_named_only_if_it_hung_up(text, cure, store, tmp_path, monkeypatch):
    told = error_of_a_step_that_raises(dist.DistBackendError(text), store, tmp_path, monkeypatch)
    assert text.replace("\n", " ") in told
    assert cure in told
    assert ("another worker" in told) == (text == HUNG_UP)


def test_other_errors_are_not_taken_for_the_networks(store, tmp_path, monkeypatch):
    with pytest.raises(RuntimeError, match="shapes"):
        error_of_a_step_that_raises(RuntimeError("shapes cannot be multiplied"), store, tmp_path, monkeypatch)


def test_a_wrong_interface_is_named_and_no_worker_is_blamed(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "missing0")
    told = r"^the workers could not connect \(.*missing0.*\); check that GLOO_SOCKET_IFNAME"
    with pytest.raises(DFlashError, match=told), connecting():
        dist.ProcessGroupGloo(dist.HashStore(), 0, 1)


def test_a_connection_that_the_other_end_closed_is_reported_with_gloos_message(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    board = dist.HashStore()
    with ThreadPoolExecutor(2) as pool:
        ends = list(pool.map(lambda rank: dist.ProcessGroupGloo(board, rank, 2, timedelta(seconds=60)), range(2)))
    del ends[1]
    with pytest.raises(ConnectionLost, match=r"^the connection to another worker was closed \(.*gloo"), exchanging():
        ends[0].allreduce([torch.ones(1)]).wait()
