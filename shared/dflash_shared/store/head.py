"""The target's frozen ends, which a drafter borrows: the embedding and the LM head."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Embedding:
    weight: Tensor  # [vocabulary, width]
    scale: float = 1.0

    def __call__(self, tokens: Tensor) -> Tensor:
        return F.embedding(tokens, self.weight).float() * self.scale


@dataclass(frozen=True)
class Head:
    weight: Tensor  # [vocabulary, width]
    bias: Tensor | None = None
    scale: float = 1.0
    cap: float | None = None

    def __call__(self, hidden: Tensor) -> Tensor:
        """hidden: [rows, width]. Float32 logits, as the target's own last step makes them."""
        logits = F.linear(hidden.to(self.weight.dtype), self.weight, self.bias).float()
        if self.scale != 1:
            logits = logits * self.scale
        return torch.tanh(logits / self.cap) * self.cap if self.cap else logits

    def of(self, tokens: Tensor) -> "Head":
        """With only these tokens' rows."""
        return replace(self, weight=self.weight[tokens], bias=None if self.bias is None else self.bias[tokens])

    @property
    def chunk_rows(self) -> int:
        """Rows of logits to hold at once: 1 GB of them on a GPU, else 128 MB. Fewer slow the product down."""
        return max(1, (1 << 28 if self.weight.is_cuda else 1 << 25) // len(self.weight))
