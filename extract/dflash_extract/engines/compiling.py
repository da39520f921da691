"""`torch.compile` for the layers, the teacher and the codec. It fuses the norms, gates and casts between matmuls."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from dflash_shared.devices import is_out_of_memory
from dflash_shared.errors import DFlashError, reason


def compiled(function: Callable[..., Any], dynamic_dim: int) -> Callable[..., Any]:
    """Compile a function once for all batch sizes, which vary along `dynamic_dim` of its tensor arguments.

    A tensor that lacks that dimension varies along its last.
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
