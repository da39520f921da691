"""Refusing a run that cannot fit its device, and saying which flags made it so large."""

import psutil
import torch

from dflash_shared.errors import DFlashError
from dflash_shared.settings import flag
from dflash_train.settings import LARGE_DEFAULTS, TrainSettings

# What a 27B target's drafter has. A flag that is set above this is the likely cause of a lack of memory.
_USUAL_SIZES = {
    "block_size": LARGE_DEFAULTS["block_size"],
    "max_anchors": LARGE_DEFAULTS["max_anchors"],
    "token_budget": LARGE_DEFAULTS["token_budget"],
    "rows_per_step": LARGE_DEFAULTS["rows_per_step"],
    "num_draft_layers": LARGE_DEFAULTS["num_draft_layers"],
    "rank": LARGE_DEFAULTS["rank"],
    "intermediate_size": 17_408,
    "num_heads": 32,
    "head_dim": 128,
    "prefetch": 4,
}
_MARGIN = 2  # the estimate is of an uncompiled step, so only a run that is this many times too large is refused


def memory_cure(asked: TrainSettings) -> str:
    """Return advice for a lack of memory. It names the flags that were given unusually large values, if any were."""
    excess = {name: (getattr(asked, name) or 0) / usual for name, usual in _USUAL_SIZES.items()}
    largest_first = sorted(excess, key=excess.__getitem__, reverse=True)
    suspects = [f"{flag(name)} {getattr(asked, name)}" for name in largest_first if excess[name] > 1]
    if suspects:
        return f"lower {' or '.join(suspects)}, or add --fsdp"
    return "lower --prefetch, add --fsdp, or start anew with a lower --max-anchors"


def require_memory(needed_bytes: int, asked: TrainSettings, device: torch.device) -> None:
    """Refuse before anything is allocated. On a CPU the system would kill the process without a word."""
    if device.type == "cuda":
        total_bytes = torch.cuda.get_device_properties(device).total_memory
    else:
        total_bytes = psutil.virtual_memory().total
    if needed_bytes > _MARGIN * total_bytes:
        raise DFlashError(
            f"a step needs about {needed_bytes / 1e9:,.0f} GB and {device} has {total_bytes / 1e9:,.0f}; "
            f"{memory_cure(asked)}"
        )
