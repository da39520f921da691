"""What running the target gives, and the check that it is fit to be stored."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dflash_shared.errors import DFlashError


@dataclass(frozen=True)
class States:
    """The target's outputs for one or more documents, end to end, in its dtype and on its device."""

    hidden: Tensor  # [tokens, layers, width], the anchor layers' outputs
    final: Tensor  # [tokens, width], the head's input

    def only(self, tokens: Tensor) -> "States":
        """Return the states of some tokens, whose indices are on the host."""
        hidden = self.hidden[tokens.to(self.hidden.device, non_blocking=True)]
        return States(hidden, self.final[tokens.to(self.final.device, non_blocking=True)])

    def is_finite(self) -> Tensor:
        """Whether each token's states are finite, as `[tokens]`. It does not wait for the device."""
        # A sum is finite only if all its terms are, and it takes one pass over them.
        final_sums = self.final.sum(1, dtype=torch.float32).to(self.hidden.device)
        return (self.hidden.sum((1, 2), dtype=torch.float32) + final_sums).isfinite()


def require_finite(is_finite: Tensor, document_name: str) -> None:
    if not is_finite.all():
        raise DFlashError(
            f"the target's states for {document_name} are not finite; "
            "extract a new store with --dtype bfloat16 or float32"
        )
