"""What the rest of the package needs of the engine that runs the target. Only the forward pass differs by engine."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from dflash_extract.target.lineage import Lineage
from dflash_extract.target.pretrained import PretrainedTarget
from dflash_extract.target.states import States
from dflash_shared.target_head import Embedding, Head

AS_PUBLISHED = "as published"  # in `kernels`, of quantised weights that ran as they are, which may round activations


class Runner(Protocol):
    """The target, loaded and checked: `forward.Target` in transformers, or `vllm_engine.target.VllmTarget`."""

    device: torch.device  # where the anchor layers' states arrive
    dtype: torch.dtype  # the precision that the target runs in
    embedding: Embedding
    head: Head
    is_packed: bool  # whether a batch costs the sum of its documents' lengths, with no padding to the longest
    takes_pieces: bool  # whether `forward` takes a `lineage`
    most_batch_tokens: int | None  # a limit on a batch of several documents, if it has one
    rope_switch: int | None  # a length that padding must not take a document past
    is_compiled: bool  # whether the teacher and the codec should be compiled
    kernels: dict[str, str]  # what computes the states, for the manifest
    remarks: list[str]  # what to tell the user about those kernels, and about the family

    def forward(self, documents: Sequence[Tensor], multiple: int = 1, lineage: Lineage | None = None) -> States:
        """Compute the states of documents, each `[tokens]`, as if each ran alone.

        A packed row may be padded to a multiple of `multiple` tokens. The result holds no padding.
        With a `lineage`, these are pieces of documents, and each goes on from its parent.
        """
        ...


def engine_record(engine: str, version: str, pretrained: PretrainedTarget) -> dict[str, str]:
    """The entries that every runner's `kernels` begin with."""
    return {"engine": engine, "engine_version": version, "quantisation": pretrained.quant_method or "none"}
