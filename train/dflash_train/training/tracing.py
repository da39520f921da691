"""FLOPs and memory of torch code, from a run of it on tensors that have shapes and no values."""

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
    """Counts the FLOPs of matrix products, and the bytes of the tensors that operators make, until they are freed."""

    def __init__(self) -> None:
        super().__init__()
        self.flops = 0
        self.bytes = 0
        self.peak_bytes = 0
        self._counted: set[int] = set()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = operator(*args, **kwargs)
        if formula := flop_registry.get(operator.overloadpacket):
            self.flops += formula(*args, **kwargs, out_val=result)
        for each in tree_leaves(result):
            if isinstance(each, Tensor) and not operator.is_view:
                self._count(each)
        return result

    def _count(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if id(storage) not in self._counted:
            self._counted.add(id(storage))
            self.bytes += storage.nbytes()
            self.peak_bytes = max(self.peak_bytes, self.bytes)
            weakref.finalize(storage, self._forget, id(storage), storage.nbytes())

    def _forget(self, key: int, size: int) -> None:
        self._counted.discard(key)
        self.bytes -= size


@contextmanager
def tracing() -> Iterator[Trace]:
    """Within this block, new tensors take no memory and operators no time."""
    with FakeTensorMode(allow_non_fake_inputs=True), Trace() as trace:
        yield trace
