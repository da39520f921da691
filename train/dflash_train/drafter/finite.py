"""Checks that a drafter's weights and outputs hold no NaN or infinity.

Every comparison with NaN is false. So no token ranks above a label, and such a drafter would score as perfect.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from dflash_shared.errors import DFlashError

RETRAIN = "use an earlier checkpoint, or train again with a lower --lr"


class NotFinite(DFlashError):
    """A drafter's weights, outputs or loss are not finite. Unlike after a crash, trying again gives the same."""


def require_finite(weights: Mapping[str, Tensor], owner: object) -> None:
    """Refuse the weights if any value is not finite. `owner` names the file or the drafter that has them."""
    for name, weight in weights.items():
        if not is_finite(weight):
            raise NotFinite(f"{owner} has values that are not finite in {name}; {RETRAIN}")


def finite_output(output: Tensor) -> Tensor:
    """Return something that a drafter computed, or refuse it. Finite weights can be so large that it overflows."""
    if not is_finite(output):
        raise NotFinite(f"the drafter's outputs are not finite; {RETRAIN}")
    return output


def is_finite(tensor: Tensor) -> bool:
    """Say whether all values are finite. Looking at the two extremes needs no mask of the tensor's size."""
    if not tensor.numel():
        return True
    return bool(torch.stack(tensor.aminmax()).isfinite().all())
