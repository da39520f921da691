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
    """One at a time: layers of a kind share their code, so a deep target compiles as fast as a shallow one."""
    for layer in layers:
        layer.forward = compiled(layer.forward, varying=1)


def compiled(function: Callable[..., Any], varying: int) -> Callable[..., Any]:
    """Compiled once for all sizes of its tensors' dimension `varying`, or of their last if they have fewer."""
    fused = torch.compile(function)

    def call(*arguments: Any, **named: Any) -> Any:
        for each in tree_leaves((arguments, named)):
            if isinstance(each, Tensor):
                torch._dynamo.maybe_mark_dynamic(each, min(varying, each.ndim - 1))
        with _failure_explained():
            return fused(*arguments, **named)

    return call


@contextmanager
def _failure_explained() -> Iterator[None]:
    try:
        yield
    except torch._dynamo.exc.TorchDynamoException as error:
        if is_out_of_memory(error):
            raise
        raise DFlashError(f"torch.compile failed ({reason(error)}); repeat the command with --no-compile") from None
