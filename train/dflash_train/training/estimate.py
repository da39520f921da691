"""The cost estimate of a run: steps, FLOPs, memory and reads, found before it starts and without its device.

The trainer's own forward and backward passes are traced on the first packed sequence with fake tensors, which have
the real shapes but no values. The trace is not compiled, and a compiled step keeps fewer intermediate tensors. What
FSDP and the optimiser hold is not traced, but calculated from the numbers of weights.

At the end is what a device can do: its peak FLOP/s, of which MFU is a share, and its memory.
"""

import functools
import math
import resource
import sys
import timeit
import weakref
from typing import Any

import psutil
import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from dflash_shared.errors import DFlashError
from dflash_shared.store.reader import Store
from dflash_shared.target_head import GPU_CHUNK_LOGITS, Embedding, LMHead
from dflash_shared.terminal import note
from dflash_train.data.batches import Batches, PackedSequence, SequenceOrder
from dflash_train.data.blocks import AttentionPattern, Blocks
from dflash_train.data.states import StateDecoder
from dflash_train.drafter.attention import Attend, plain_attention
from dflash_train.drafter.kinds import DRAFTERS
from dflash_train.drafter.model import Drafter
from dflash_train.loss.losses import HeadLoss
from dflash_train.optim.muon import orthogonalising_flops
from dflash_train.optim.optimizers import matrix_names
from dflash_train.readable import readable_estimate
from dflash_train.run.resolve import drafter_config
from dflash_train.runtime.devices import compute_dtype
from dflash_train.settings import ResolvedSettings
from dflash_train.training.step import ForwardPass, compiles, uses_flex_attention

# Dense bfloat16 TFLOP/s, from the makers' data sheets. The first key found in a GPU's name counts, so order matters.
_DATA_SHEET_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "GB200": 2500,
    "B200": 2250,
    "A100": 312,
    "L40S": 362,
}
MEMORY_FIX = (
    "lower --prefetch, add --fsdp, or start anew with a lower --max-anchors, --token-budget or --block-size, or with "
    "a smaller drafter"
)


def estimate(
    store: Store, settings: ResolvedSettings, device: torch.device, workers: int, order: SequenceOrder | None = None
) -> dict[str, Any]:
    """Return a run's cost on that many workers, as `run --dry-run --json` prints it. The device need not be present."""
    with torch.device("meta"):
        drafter = DRAFTERS[settings.drafter](drafter_config(settings, store.manifest.target))
    batches = Batches(store, settings, order=order)
    sequence = batches.sequence(settings.continuation.rows_after_step + 1, 0)
    sequences_per_epoch = batches.order.sequences_in(1)
    _, tokens_per_epoch = batches.order.progress(sequences_per_epoch)
    sequences_in_run = (settings.steps - settings.continuation.step) * settings.rows_per_step

    sequence_flops, traced_bytes = _trace(drafter, sequence, store, settings, device, workers)
    matrices = _muon_matrices(drafter, settings)
    muon_flops = sum(orthogonalising_flops(matrix.shape, settings.muon_ns_steps) for matrix in matrices)
    traced_blocks = settings.max_anchors if compiles(settings, device) else len(sequence.blocks.anchors)
    flops_per_step = settings.rows_per_step * sequence_flops + muon_flops

    # Storage must keep up with a well-tuned step. Its MFU is as tests/bench/trace_step.py calculates it for 27B.
    is_absent = device.type == "cuda" and not torch.cuda.is_available()
    dtype = compute_dtype(device, settings.precision)
    peak = _DATA_SHEET_TFLOPS["H100"] * 1e12 if is_absent else peak_flops(device, dtype)
    mfu = 0.7 if settings.precision == "float8" and device.type == "cuda" else 0.55  # of the bfloat16 peak
    step_seconds = flops_per_step / (workers * (peak * mfu))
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
    return {
        "parameters": sum(weight.numel() for weight in drafter.parameters()),
        "steps": settings.steps,
        "steps_per_epoch": math.ceil(sequences_per_epoch / settings.rows_per_step),
        "tokens_per_epoch": tokens_per_epoch,
        "tokens": tokens_per_epoch * sequences_in_run // sequences_per_epoch,  # if all epochs pack as the first does
        "flops_per_step": round(flops_per_step),  # of all workers together, the optimiser's included
        "flops_per_block": round(sequence_flops / traced_blocks),  # without the optimiser's, as MFU counts them
        "peak_memory_bytes": traced_bytes + bytes_between_steps(drafter, sequence, settings, workers),  # of one worker
        "read_bytes_per_step": round(read_bytes),  # of all workers together
        "read_bytes_per_second": round(read_bytes / step_seconds),  # that storage must deliver, so that no step waits
        "device": device.type,
        "workers": workers,
        "sources": sources,
        "repeated_answers": batches.order.selection.repeated_answers,  # duplicates, which are not trained on again
    }


def check_estimate(
    settings: ResolvedSettings, order: SequenceOrder, device: torch.device, workers: int
) -> dict[str, Any]:
    """Print and return the cost, or refuse a run that cannot fit, which on a CPU would be killed without a word."""
    cost = estimate(order.selection.stores[0], settings, device, workers, order)
    is_gpu = device.type == "cuda"
    total_bytes = torch.cuda.get_device_properties(device).total_memory if is_gpu else psutil.virtual_memory().total
    if cost["peak_memory_bytes"] > 2 * total_bytes:  # with a margin, since the estimate is of an uncompiled step
        raise DFlashError(
            f"a step needs about {cost['peak_memory_bytes'] / 1e9:,.0f} GB and {device} has {total_bytes / 1e9:,.0f}; "
            f"{MEMORY_FIX}"
        )
    note(readable_estimate(cost))
    return cost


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
    accumulates = settings.rows_per_step > workers  # a worker adds up the gradients of several sequences
    uses_flex = uses_flex_attention(settings, device)
    attention = _flex_attention_stand_in if uses_flex else plain_attention
    decoder = StateDecoder(store, config.layers, torch.device("cpu"), control=config.control)
    for document in sequence.documents:
        document.codec.prepare(torch.device("cpu"))  # before the trace, or the codec would keep fake tables

    # In this block, new tensors take no memory and operators compute nothing. Real tensors may be inputs.
    with FakeTensorMode(allow_non_fake_inputs=True), Trace() as trace:
        weights = {name: torch.empty(meta.shape, dtype=weight_dtype) for name, meta in drafter.state_dict().items()}
        drafter.load_state_dict(weights | {"input_scale": weights["input_scale"].float()}, assign=True)
        embedding = Embedding(torch.empty(target.vocab_size, target.width, dtype=dtype))
        head_weight = embedding.weight if target.tied_head else torch.empty_like(embedding.weight)
        head_class = _GpuHead if device.type == "cuda" else LMHead
        lm_head = drafter.own_lm_head(head_class(head_weight, None, target.logit_scale, target.logit_cap))
        forward = ForwardPass(
            settings, decoder, drafter, attention, embedding, lm_head, HeadLoss(), compiles(settings, device)
        )
        if accumulates:  # the peak is in a later sequence, when the gradients exist already
            for parameter in drafter.parameters():
                parameter.grad = torch.empty_like(parameter)
        result = forward(1, sequence)
        (result.loss * result.weight).sum().backward()

    peak_bytes = trace.peak_bytes
    if workers > 1 and settings.fsdp:
        # The trace holds all layers' weights, and their gradients if it accumulates. `--fsdp` holds two layers' only.
        layer_bytes = sum(weight.nbytes for weight in drafter.layers[0].parameters()) * (2 if accumulates else 1)
        peak_bytes -= max(0, len(drafter.layers) - 2) * layer_bytes

    flops, blocks = trace.flops, sequence.blocks
    if uses_flex:  # which is not traced, so count the pairs of a query and a key that it sees
        for pattern in config.attention_patterns:
            context_lengths = (blocks.anchors[:, None] - blocks.first_context(pattern.window)).clamp(min=0)
            pairs = int(context_lengths.sum()) + len(blocks.anchors) * int(blocks.sees_slot(pattern).sum())
            flops += 12 * pairs * config.num_heads * config.head_dim  # the scores' and values' matmuls, with gradients
    return flops, peak_bytes


def bytes_between_steps(drafter: Drafter, sequence: PackedSequence, settings: ResolvedSettings, workers: int) -> int:
    """Return what the trace does not see: a worker's share of the float32 state, and its prefetched batches."""
    parameters = sum(weight.numel() for weight in drafter.parameters())
    under_muon = sum(matrix.numel() for matrix in _muon_matrices(drafter, settings))
    values = 2 * parameters - under_muon  # AdamW keeps two moments, and Muon one
    if workers > 1:
        values += 2 * parameters  # the weights themselves, and their reduced gradients
    sequences = math.ceil(settings.rows_per_step / workers) * (settings.prefetch + 1)
    return torch.float32.itemsize * values // workers + sequences * _stored_bytes(sequence)


def _stored_bytes(sequence: PackedSequence) -> int:
    """Return the bytes of a sequence's states and teacher, before any compression."""
    states = [array for document in sequence.documents for array in document.encoded]
    teacher = [getattr(document, name) for document in sequence.documents for name in sequence.teacher]
    return sum(array.nbytes for array in states + teacher)


def _muon_matrices(drafter: Drafter, settings: ResolvedSettings) -> list[Tensor]:
    return [drafter.get_parameter(name) for name in matrix_names(drafter)] if settings.optimizer == "muon" else []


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


class Trace(TorchDispatchMode):
    """Sees every operator that runs. It sums the FLOPs of matmuls, and the bytes of the tensors still alive."""

    def __init__(self) -> None:
        super().__init__()
        self.flops = 0
        self.peak_bytes = 0
        self._live_bytes: dict[int, int] = {}  # by the id of each storage

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = operator(*args, **kwargs)
        flop_formula = flop_registry.get(operator.overloadpacket)
        if flop_formula:
            self.flops += flop_formula(*args, **kwargs, out_val=result)
        for output in tree_leaves(result):
            if not isinstance(output, Tensor) or operator.is_view:
                continue
            storage = output.untyped_storage()
            if id(storage) not in self._live_bytes:  # an in-place operator returns memory that is counted already
                self._live_bytes[id(storage)] = storage.nbytes()
                self.peak_bytes = max(self.peak_bytes, sum(self._live_bytes.values()))
                weakref.finalize(storage, self._live_bytes.pop, id(storage))
        return result


def peak_memory(device: torch.device) -> int:
    """Return the most bytes in use since the process began: by tensors on a GPU, or else by the entire process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024  # macOS reports bytes, and Linux KiB
    return bytes_per_unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


@functools.cache
def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Return the device's peak FLOP/s: from its data sheet if we have that, or else that of a large matmul now."""
    if device.type == "cuda" and dtype == torch.bfloat16:
        gpu_name = torch.cuda.get_device_name(device)
        for model, tflops in _DATA_SHEET_TFLOPS.items():
            if model in gpu_name:
                return tflops * 1e12

    size = 1024 if device.type == "cpu" else 8192
    matrix = torch.rand(size, size, device=device, dtype=dtype)
    # Reading a value waits for the device. The fastest time counts, since the first may include a warmup.
    seconds = timeit.repeat(lambda: (matrix @ matrix)[0, 0].item(), number=1, repeat=3)
    return 2 * size**3 / min(seconds)
