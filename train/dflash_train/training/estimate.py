"""The cost estimate of a run: steps, FLOPs, memory and reads, found before it starts and without its device.

The trainer's own forward and backward passes are traced on the first packed sequence with fake tensors, which have
the real shapes but no values. The trace is not compiled, and a compiled step keeps fewer intermediate tensors. What
FSDP and the optimiser hold is not traced, but calculated from the numbers of weights.
"""

import math
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from heapq import nlargest
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from dflash_shared.store.reader import Store
from dflash_shared.store.sources import MOST_SOURCES_SHOWN
from dflash_shared.target_head import GPU_CHUNK_LOGITS, Embedding, LMHead
from dflash_shared.terminal import printable
from dflash_train.data.batches import Batches, PackedSequence
from dflash_train.data.blocks import AttentionPattern, Blocks
from dflash_train.data.packing import SequenceOrder
from dflash_train.data.states import StateDecoder
from dflash_train.drafter.attention import Attend, plain_attention
from dflash_train.drafter.kinds import DRAFTERS, attention_flops
from dflash_train.drafter.model import Drafter
from dflash_train.loss.losses import HeadLoss
from dflash_train.optim.newton_schulz import orthogonalising_flops
from dflash_train.optim.optimizers import matrix_names
from dflash_train.run.resolve import drafter_config
from dflash_train.runtime.precision import compute_dtype
from dflash_train.settings import ResolvedSettings
from dflash_train.training.hardware import planned_flops
from dflash_train.training.step import ForwardPass, compiles, uses_flex_attention

_CPU = torch.device("cpu")
_LAYERS_GATHERED_BY_FSDP = 2  # at a time, under --fsdp
_SI_PREFIXES = ("", "k", "M", "G", "T", "P")


@dataclass(frozen=True)
class Estimate:
    """The cost of a run. The fields are the keys of `dflash-train run --dry-run --json`."""

    parameters: int
    steps: int
    steps_per_epoch: int
    tokens_per_epoch: int
    tokens: int  # in the entire run, if all epochs have as many sequences as the first
    flops_per_step: int  # of all workers together, the optimiser's included
    peak_memory_bytes: int  # of one worker's tensors
    read_bytes_per_step: int  # of all workers together
    read_bytes_per_second: int  # that storage must deliver, so that no step waits
    device: str
    workers: int
    sources: dict[str, dict[str, float]]  # each has `documents`, `supervised_tokens`, `share` and `epochs`
    repeated_answers: int  # duplicates, which are not trained on again

    def __str__(self) -> str:
        where = self.device if self.workers == 1 else f"each of {self.workers} workers ({self.device})"
        lines = [
            f"the drafter has {self.parameters:,} parameters\n"
            f"an epoch is {self.steps_per_epoch:,} steps and {self.tokens_per_epoch:,} tokens; "
            f"the run is {self.steps:,} steps and about {self.tokens:,} tokens\n"
            f"a step is about {_with_si_prefix(self.flops_per_step, 'FLOP')}, "
            f"with up to {_with_si_prefix(self.peak_memory_bytes, 'B')} of tensors on {where}\n"
            f"a step reads about {_with_si_prefix(self.read_bytes_per_step, 'B')} of the store, "
            f"so storage should deliver {_with_si_prefix(self.read_bytes_per_second, 'B/s')}"
        ]
        largest = set(nlargest(MOST_SOURCES_SHOWN, self.sources, lambda name: self.sources[name]["share"]))
        for name, source in self.sources.items():
            if name in largest:
                lines.append(
                    f"{printable(name)}: {source['documents']:,} documents, {source['epochs']:,.2f} epochs, "
                    f"{source['share']:.1%} of the supervised tokens"
                )
        if len(self.sources) > len(largest):
            lines.append(f"{len(self.sources) - len(largest):,} smaller sources are listed by --dry-run --json")
        if self.repeated_answers:
            lines.append(f"{self.repeated_answers:,} answers are duplicates, and each is trained on once per epoch")
        return "\n".join(lines)


def estimate(
    store: Store, settings: ResolvedSettings, device: torch.device, workers: int, order: SequenceOrder | None = None
) -> Estimate:
    """Work out the cost of a run on that many workers. The device need not be present."""
    with torch.device("meta"):
        drafter = DRAFTERS[settings.drafter](drafter_config(settings, store.manifest.target))
    batches = Batches(store, settings, order=order)
    sequence = batches.row(settings.continuation.rows_after_step + 1, 0)
    sequences_per_epoch = batches.order.sequences_in(1)
    tokens_per_epoch = batches.order.progress(sequences_per_epoch).tokens
    sequences_in_run = (settings.steps - settings.continuation.step) * settings.rows_per_step

    sequence_flops, traced_bytes = _trace(drafter, sequence, store, settings, device, workers)
    matrices = _muon_matrices(drafter, settings)
    muon_flops = sum(orthogonalising_flops(matrix.shape, settings.muon_ns_steps) for matrix in matrices)
    flops_per_step = settings.rows_per_step * sequence_flops + muon_flops
    peak_bytes = (
        traced_bytes
        + _sharded_state_bytes(drafter, settings, workers)
        + _prefetched_bytes(sequence, settings, workers)
        - _bytes_saved_by_fsdp(drafter, settings, device, workers)
    )
    step_seconds = flops_per_step / (workers * planned_flops(device, settings.precision))
    tokens_per_step = tokens_per_epoch / sequences_per_epoch * settings.rows_per_step
    read_bytes = tokens_per_step * _stored_bytes(sequence) / len(sequence.blocks.positions)

    sources = {}
    for source in batches.order.selection.sources:
        sources[source.name] = {
            "documents": len(source.documents),
            "supervised_tokens": source.supervised_tokens,
            "share": source.share,
            "epochs": sequences_in_run / sequences_per_epoch * source.passes,
        }
    return Estimate(
        parameters=_count_values(drafter.parameters()),
        steps=settings.steps,
        steps_per_epoch=math.ceil(sequences_per_epoch / settings.rows_per_step),
        tokens_per_epoch=tokens_per_epoch,
        tokens=tokens_per_epoch * sequences_in_run // sequences_per_epoch,
        flops_per_step=round(flops_per_step),
        peak_memory_bytes=peak_bytes,
        read_bytes_per_step=round(read_bytes),
        read_bytes_per_second=round(read_bytes / step_seconds),
        device=device.type,
        workers=workers,
        sources=sources,
        repeated_answers=batches.order.selection.repeated_answers,
    )


def _trace(
    drafter: Drafter,
    sequence: PackedSequence,
    store: Store,
    settings: ResolvedSettings,
    device: torch.device,
    workers: int,
) -> tuple[float, int]:
    """Return the FLOPs and the peak bytes of a forward and a backward pass. The drafter is left with fake weights.

    The bytes are those of the embedding and the LM head, the weights in use, their gradients, and the activations.
    """
    config = drafter.config
    target = store.manifest.target
    dtype = compute_dtype(device, settings.precision)
    # Several workers compute with copies of the float32 weights, which they gather in the compute dtype.
    weight_dtype = dtype if workers > 1 else torch.float32
    uses_flex = uses_flex_attention(settings, device)
    attention = _flex_attention_stand_in if uses_flex else plain_attention
    decoder = StateDecoder(store, config.layers, _CPU, control=config.control)
    for document in sequence.documents:
        document.codec.prepare(_CPU)  # before the trace, or the codec would keep fake tables for later use

    with tracing() as trace:
        weights = {name: torch.empty(meta.shape, dtype=weight_dtype) for name, meta in drafter.state_dict().items()}
        drafter.load_state_dict(weights | {"input_scale": weights["input_scale"].float()}, assign=True)
        embedding = Embedding(torch.empty(target.vocab_size, target.width, dtype=dtype))
        head_weight = embedding.weight if target.tied_head else torch.empty_like(embedding.weight)
        head_class = _GpuHead if device.type == "cuda" else LMHead
        head = drafter.own_lm_head(head_class(head_weight, None, target.logit_scale, target.logit_cap))
        forward = ForwardPass(
            settings, decoder, drafter, attention, embedding, head, HeadLoss(), compiles(settings, device)
        )
        if _accumulates(settings, workers):  # the peak is in a later sequence, when the gradients exist already
            for parameter in drafter.parameters():
                parameter.grad = torch.empty_like(parameter)
        result = forward(1, sequence)
        (result.loss * result.weight).sum().backward()

    untraced_flops = attention_flops(sequence.blocks, config) if uses_flex else 0
    return trace.flops + untraced_flops, trace.peak_bytes


def _sharded_state_bytes(drafter: Drafter, settings: ResolvedSettings, workers: int) -> int:
    """Return a worker's share of the float32 state, which the trace does not see."""
    parameters = _count_values(drafter.parameters())
    under_muon = _count_values(_muon_matrices(drafter, settings))
    under_adamw = parameters - under_muon
    values = under_muon + 2 * under_adamw  # Muon keeps one moment, and AdamW two
    if workers > 1:
        values += 2 * parameters  # the weights themselves, and their reduced gradients
    return torch.float32.itemsize * values // workers


def _prefetched_bytes(sequence: PackedSequence, settings: ResolvedSettings, workers: int) -> int:
    """Return the bytes of stored states that a worker holds, for this step and for those that are read ahead."""
    per_worker = math.ceil(settings.rows_per_step / workers)
    return _stored_bytes(sequence) * per_worker * (settings.prefetch + 1)


def _stored_bytes(sequence: PackedSequence) -> int:
    """Return the bytes of a sequence's states and teacher, before any compression."""
    total = 0
    for document in sequence.documents:
        arrays = [*document.encoded, *(getattr(document, name) for name in sequence.teacher)]
        total += sum(array.nbytes for array in arrays)
    return total


def _bytes_saved_by_fsdp(drafter: Drafter, settings: ResolvedSettings, device: torch.device, workers: int) -> int:
    """The trace holds the weights of all layers at once. Return how much of that `--fsdp` does not hold."""
    if workers == 1 or not settings.fsdp:
        return 0
    absent_layers = max(0, len(drafter.layers) - _LAYERS_GATHERED_BY_FSDP)
    layer_bytes = _count_values(drafter.layers[0].parameters()) * compute_dtype(device, settings.precision).itemsize
    saved = absent_layers * layer_bytes
    if _accumulates(settings, workers):
        saved *= 2  # nor do those layers' full gradients wait for the next sequence
    return saved


def _accumulates(settings: ResolvedSettings, workers: int) -> bool:
    """Say whether a worker adds up the gradients of several sequences in a step."""
    return settings.rows_per_step > workers


def _muon_matrices(drafter: Drafter, settings: ResolvedSettings) -> list[Tensor]:
    if settings.optimizer != "muon":
        return []
    return [drafter.get_parameter(name) for name in matrix_names(drafter)]


def _count_values(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors)


class _GpuHead(LMHead):
    """An LM head that takes chunks of a GPU's size, although its fake weight says that it is on the CPU."""

    @property
    def chunk_tokens(self) -> int:
        return max(1, GPU_CHUNK_LOGITS // len(self.weight))


def _flex_attention_stand_in(blocks: Blocks, pattern: AttentionPattern) -> Attend:
    """FlexAttention cannot be traced without a GPU. This keeps the same tensors, and the trace counts no FLOP of it."""

    def attend(query: Tensor, key: Tensor, value: Tensor, context_key: Tensor, context_value: Tensor) -> Tensor:
        keys = torch.cat([context_key, key.flatten(0, 1)])
        values = torch.cat([context_value, value.flatten(0, 1)])
        # From [positions, heads, head_dim] to [1, heads, positions, head_dim], and back.
        inputs = [tensor[None].transpose(1, 2) for tensor in (query.flatten(0, 1), keys, values)]
        result = F.scaled_dot_product_attention(inputs[0], inputs[1], inputs[2], enable_gqa=True)
        return result.squeeze(0).transpose(0, 1).reshape(query.shape)

    return attend


def _with_si_prefix(amount: float, unit: str) -> str:
    power_of_1000 = min(int(math.log10(amount)) // 3, len(_SI_PREFIXES) - 1)
    return f"{amount / 1000**power_of_1000:,.1f} {_SI_PREFIXES[power_of_1000]}{unit}"


class Trace(TorchDispatchMode):
    """Sees every operator that runs. It sums the FLOPs of matmuls, and the bytes of the tensors still alive."""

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
