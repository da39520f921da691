"""Tries each collective that a step uses, at start-up, so that a link that hangs or corrupts costs under a minute.

On GPUs that are joined only by PCIe, NCCL copies directly between them. Where the IOMMU or a switch's ACS gets in the
way, such a copy never ends or delivers wrong bytes, and NCCL reports nothing.
"""

import threading
from concurrent.futures import Future

import torch
import torch.distributed as dist

from dflash_shared.errors import DFlashError

PROBE_SECONDS = 50.0
_VALUES = 1 << 18  # that a rank sends in one collective
_FIX_BY_DEVICE = {
    "cuda": "on PCIe GPUs set NCCL_P2P_DISABLE=1, or turn off ACS and boot with iommu=pt; between nodes check "
    "NCCL_SOCKET_IFNAME or set NCCL_IB_DISABLE=1 (NCCL_DEBUG=INFO shows the link)",
    "cpu": "check that GLOO_SOCKET_IFNAME names an interface that every worker can reach",
}


class ProbeTimeout(DFlashError):
    """A collective is still running, so the process cannot exit in the usual way."""


def probe_collectives(device: torch.device, seconds: float) -> None:
    """Every rank must call this at about the same time."""
    fix = _FIX_BY_DEVICE[device.type]
    outcome: Future[bool] = Future()

    def probe() -> None:
        try:
            outcome.set_result(_collectives_are_right(device))
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=probe, daemon=True).start()  # NCCL's set-up blocks its caller, and has no timeout
    try:
        is_right = outcome.result(seconds)
    except TimeoutError:
        raise ProbeTimeout(
            f"the workers' first collectives did not finish in {seconds:g} s; {fix}; "
            "if the network is only slow to connect, raise --stall-seconds"
        ) from None
    if not is_right:
        raise DFlashError(f"the workers' first collectives gave wrong values; {fix}")


def _collectives_are_right(device: torch.device) -> bool:
    rank = dist.get_rank()
    world_size = dist.get_world_size()
    if device.type == "cuda":
        torch.cuda.set_device(device)  # each thread has its own
    # Rank r sends `table[r, s]` to rank s.
    table = torch.arange(world_size**2, dtype=torch.float64, device=device).view(world_size, world_size, 1)
    table = table.expand(-1, -1, _VALUES // world_size + 1)
    sent = table[rank].contiguous()

    reduced = sent.clone()
    dist.all_reduce(reduced)
    gathered = torch.empty_like(sent)
    dist.all_gather(list(gathered), sent[0])
    scattered = torch.empty_like(sent[0])
    dist.reduce_scatter(scattered, list(sent))
    exchanged = torch.empty_like(sent)
    dist.all_to_all_single(exchanged, sent)

    total = table.sum(0)
    pairs = [(reduced, total), (gathered, table[:, 0]), (scattered, total[rank]), (exchanged, table[:, rank])]
    return all(torch.equal(result, expected) for result, expected in pairs)
