"""`torch.compile` for extraction. It fuses the norms, gates and casts that lie between the matrix products."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from dflash_shared.devices import is_out_of_memory
from dflash_shared.errors import DFlashError, reason


def compile_layers(layers: Iterable[nn.Module]) -> None:
    """Compile each layer alone. Layers of one kind share the code, so depth adds no compilation."""
    for layer in layers:
        layer.forward = compiled(layer.forward, dynamic_dim=1)  # [1, length, width]


def compiled(function: Callable[..., Any], dynamic_dim: int) -> Callable[..., Any]:
    """Compile a function once for all batch sizes, which vary along `dynamic_dim` of its tensor arguments.

    A tensor that lacks that dimension varies along its last.
    """
    fused = torch.compile(function)

    def call(*arguments: Any, **named: Any) -> Any:
        for argument in tree_leaves((arguments, named)):
            if isinstance(argument, Tensor):
                torch._dynamo.maybe_mark_dynamic(argument, min(dynamic_dim, argument.ndim - 1))
        with _failure_explained():
            return fused(*arguments, **named)

    return call


@contextmanager
def _failure_explained() -> Iterator[None]:
    try:
        yield
    except torch._dynamo.exc.TorchDynamoException as error:
        if is_out_of_memory(error):  # the caller can go on with a smaller batch
            raise
        raise DFlashError(f"torch.compile failed ({reason(error)}); repeat the command with --no-compile") from None
