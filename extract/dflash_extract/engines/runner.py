"""The interface of an engine: a `Runner` turns a batch of documents into their hidden states.

Only that forward pass differs by engine. Batching, the teacher and the codec are the same for both.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from dflash_extract.engines.prefix_cache import PrefixCache
from dflash_shared.devices import is_out_of_memory, pick_device
from dflash_shared.errors import DFlashError, reason
from dflash_shared.target_head import Embedding, LMHead

AS_PUBLISHED = "as published"  # in `kernels`, of quantised weights that ran as they are, which may round activations


@dataclass(frozen=True)
class States:
    """The target's outputs for one or more documents, end to end, in its dtype and on its device."""

    hidden: Tensor  # [tokens, layers, hidden], the anchor layers' outputs
    final: Tensor  # [tokens, hidden], the LM head's input

    def is_finite(self) -> Tensor:
        """Whether each token's states are finite, as `[tokens]`. It does not synchronise with the device."""
        # A sum is finite only if all its terms are, and it takes one pass over them.
        final_sums = self.final.sum(1, dtype=torch.float32).to(self.hidden.device)
        return (self.hidden.sum((1, 2), dtype=torch.float32) + final_sums).isfinite()


class Runner(ABC):
    """The target, loaded and checked: a `TransformersRunner` or a `VllmRunner`."""

    dtype: torch.dtype  # the precision that the target runs in
    embedding: Embedding
    lm_head: LMHead
    is_packed = False  # whether a batch costs the sum of its documents' lengths, with no padding to the longest
    is_compiled = False  # whether the teacher and the codec should be compiled
    has_prefix_cache = False  # whether `forward` takes a prefix cache
    max_batch_tokens: int | None = None  # a limit on a batch of several documents
    rope_switch: int | None = None  # a length that padding must not take a document past

    def __init__(self, device_name: str, engine: str, version: str, quant_method: str | None) -> None:
        self.device = pick_device(device_name)  # where the anchor layers' states arrive
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)  # Triton kernels run on the current device
        # What computes the states, for the manifest, and what to tell the user about that.
        self.kernels = {"engine": engine, "engine_version": version, "quantisation": quant_method or "none"}
        self.warnings: list[str] = []

    @abstractmethod
    def forward(
        self, documents: Sequence[Tensor], multiple: int = 1, cache: PrefixCache | None = None, images: Any = None
    ) -> States:
        """Compute the states of documents, each `[tokens]`, as if each ran alone.

        A packed sequence may be padded to a multiple of `multiple` tokens. The result holds no padding.
        With a `cache`, the documents are its chunks, and each continues its parent.
        Documents that have images are keyed and complete, and `images` is what `prepare_images` made for them.
        """

    @abstractmethod
    def prepare_images(self, documents: Sequence[Tensor], multiple: int, images: Sequence[Any]) -> Any:
        """Do the host's work on these documents' decoded images. A thread calls it while an earlier batch runs."""


def require_finite(is_finite: Tensor, document_name: str) -> None:
    if not is_finite.all():
        raise DFlashError(
            f"the target's states for {document_name} are not finite; "
            "extract a new store with --dtype bfloat16 or float32"
        )


def default_batch_tokens(device_type: str) -> int:
    return 16384 if device_type == "cuda" else 2048


def relative_errors(found: Tensor, expected: Tensor) -> Tensor:
    """Return each vector's error as a share of its own length, so that one huge token cannot hide the others."""
    expected = expected.float()
    return (found.to(expected) - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-12)


def compiled(function: Callable[..., Any], dynamic_dim: int) -> Callable[..., Any]:
    """Compile a function once for all batch sizes, which vary along `dynamic_dim` of its tensor arguments.

    A tensor that lacks that dimension varies along its last. Compiling fuses norms, gates and casts between matmuls.
    """
    fused = torch.compile(function)

    def call(*arguments: Any, **named: Any) -> Any:
        for argument in tree_leaves((arguments, named)):
            if isinstance(argument, torch.Tensor):
                torch._dynamo.maybe_mark_dynamic(argument, min(dynamic_dim, argument.ndim - 1))
        try:
            return fused(*arguments, **named)
        except torch._dynamo.exc.TorchDynamoException as error:
            if is_out_of_memory(error):  # the caller can retry with a smaller batch
                raise
            raise DFlashError(f"torch.compile failed ({reason(error)}); repeat the command with --no-compile") from None

    return call
