"""Counting the FLOPs and the memory of torch code by running it on fake tensors, which have shapes but no values."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry


class Trace(TorchDispatchMode):
    """Sees every operator that runs. It sums the FLOPs of matrix products, and the bytes of the tensors still alive."""

    def __init__(self) -> None:
        super().__init__()
        self.flops = 0
        self.peak_bytes = 0
        self._live_bytes = 0
        self._live_storages: set[int] = set()  # by id

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = operator(*args, **kwargs)
        flop_formula = flop_registry.get(operator.overloadpacket)
        if flop_formula:
            self.flops += flop_formula(*args, **kwargs, out_val=result)
        for output in tree_leaves(result):
            if isinstance(output, Tensor) and not operator.is_view:
                self._count_until_freed(output)
        return result

    def _count_until_freed(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if id(storage) in self._live_storages:  # an in-place operator returns memory that is counted already
            return
        self._live_storages.add(id(storage))
        self._live_bytes += storage.nbytes()
        self.peak_bytes = max(self.peak_bytes, self._live_bytes)
        weakref.finalize(storage, self._on_freed, id(storage), storage.nbytes())

    def _on_freed(self, storage_id: int, size: int) -> None:
        self._live_storages.discard(storage_id)
        self._live_bytes -= size


@contextmanager
def tracing() -> Iterator[Trace]:
    """Within this block, new tensors take no memory and operators compute nothing. Real tensors may be inputs."""
    with FakeTensorMode(allow_non_fake_inputs=True), Trace() as trace:
        yield trace
