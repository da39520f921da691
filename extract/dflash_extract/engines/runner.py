"""The interface of an engine: a `Runner` turns a batch of documents into their hidden states.

Only that forward pass differs by engine. Batching, the teacher and the codec are the same for both.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from dflash_extract.checkpoint.pretrained import PretrainedTarget
from dflash_extract.engines.prefix_cache import PrefixCache
from dflash_shared.errors import DFlashError
from dflash_shared.target_head import Embedding, LMHead

AS_PUBLISHED = "as published"  # in `kernels`, of quantised weights that ran as they are, which may round activations


@dataclass(frozen=True)
class EngineOptions:
    """The values of the flags that have these names. An engine ignores those that are for the other."""

    max_length: int = 8192
    batch_tokens: int | None = None
    compile: bool | None = None  # None compiles on a GPU, but in transformers not over several
    engine_args: dict[str, Any] | None = None
    pack: bool = True


@dataclass(frozen=True)
class States:
    """The target's outputs for one or more documents, end to end, in its dtype and on its device."""

    hidden: Tensor  # [tokens, layers, hidden], the anchor layers' outputs
    final: Tensor  # [tokens, hidden], the LM head's input

    def only(self, tokens: Tensor) -> "States":
        """Return the states of some tokens, whose indices are on the host."""
        hidden = self.hidden[tokens.to(self.hidden.device, non_blocking=True)]
        return States(hidden, self.final[tokens.to(self.final.device, non_blocking=True)])

    def is_finite(self) -> Tensor:
        """Whether each token's states are finite, as `[tokens]`. It does not synchronise with the device."""
        # A sum is finite only if all its terms are, and it takes one pass over them.
        final_sums = self.final.sum(1, dtype=torch.float32).to(self.hidden.device)
        return (self.hidden.sum((1, 2), dtype=torch.float32) + final_sums).isfinite()


class Runner(Protocol):
    """The target, loaded and checked: a `TransformersRunner` or a `VllmRunner`."""

    device: torch.device  # where the anchor layers' states arrive
    dtype: torch.dtype  # the precision that the target runs in
    embedding: Embedding
    head: LMHead
    is_packed: bool  # whether a batch costs the sum of its documents' lengths, with no padding to the longest
    has_prefix_cache: bool  # whether `forward` takes a prefix cache
    max_batch_tokens: int | None  # a limit on a batch of several documents, if it has one
    rope_switch: int | None  # a length that padding must not take a document past
    is_compiled: bool  # whether the teacher and the codec should be compiled
    kernels: dict[str, str]  # what computes the states, for the manifest
    remarks: list[str]  # what to tell the user about those kernels

    def forward(self, documents: Sequence[Tensor], multiple: int = 1, cache: PrefixCache | None = None) -> States:
        """Compute the states of documents, each `[tokens]`, as if each ran alone.

        A packed sequence may be padded to a multiple of `multiple` tokens. The result holds no padding.
        With a `cache`, the documents are its chunks, and each continues its parent.
        """
        ...


def engine_record(engine: str, version: str, pretrained: PretrainedTarget) -> dict[str, str]:
    """The entries that every runner's `kernels` begin with."""
    return {"engine": engine, "engine_version": version, "quantisation": pretrained.quant_method or "none"}


def require_finite(is_finite: Tensor, document_name: str) -> None:
    if not is_finite.all():
        raise DFlashError(
            f"the target's states for {document_name} are not finite; "
            "extract a new store with --dtype bfloat16 or float32"
        )
