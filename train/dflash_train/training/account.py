"""What a run will cost, found before it starts and without its device.

The trainer's own forward and backward passes are traced on the run's first row, at the real shapes. The trace is not
compiled, and a compiled step keeps fewer intermediate tensors. What FSDP and the optimiser hold is added by count.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash_shared.store.reader import Store
from dflash_shared.target_head import GPU_CHUNK_LOGITS, Embedding, Head
from dflash_train.data.batches import Batches, PackedRow
from dflash_train.data.blocks import AttentionPattern, Blocks
from dflash_train.data.packing import RowOrder
from dflash_train.data.states import StateDecoder
from dflash_train.drafter.attention import Attend, plain_attention
from dflash_train.drafter.flops import attention_flops
from dflash_train.drafter.kinds import DRAFTERS
from dflash_train.drafter.model import Drafter
from dflash_train.loss.losses import HeadLoss
from dflash_train.runtime.precision import compute_dtype
from dflash_train.settings import ResolvedSettings
from dflash_train.training.forward import ForwardPass
from dflash_train.training.muon import orthogonalising_flops
from dflash_train.training.optimizers import matrix_names
from dflash_train.training.resolve import drafter_config
from dflash_train.training.step import compiles, uses_flex_attention
from dflash_train.training.tracing import tracing

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Account:
    """The fields are the keys of `dflash-train run --dry-run --json`."""

    parameters: int
    steps: int
    steps_per_epoch: int
    tokens_per_epoch: int
    tokens: int  # in the whole run, if all epochs have as many rows as the first
    flops_per_step: int  # of all workers together, the optimiser's included
    peak_memory_bytes: int  # of one worker's tensors
    device: str
    workers: int

    def __str__(self) -> str:
        where = self.device if self.workers == 1 else f"each of {self.workers} workers ({self.device})"
        return (
            f"the drafter has {self.parameters:,} parameters\n"
            f"an epoch is {self.steps_per_epoch:,} steps and {self.tokens_per_epoch:,} tokens; "
            f"the run is {self.steps:,} steps and about {self.tokens:,} tokens\n"
            f"a step is about {_scaled(self.flops_per_step, 'FLOP')}, "
            f"with up to {_scaled(self.peak_memory_bytes, 'B')} of tensors on {where}"
        )


def account(store: Store, settings: ResolvedSettings, device: torch.device, workers: int) -> Account:
    """The device need not be present."""
    with torch.device("meta"):
        drafter = DRAFTERS[settings.drafter](drafter_config(settings, store.manifest.target))
    row = Batches(store, settings).row(1, 0)
    row_flops, pass_bytes = _traced_passes(store, settings, row, device, workers)
    order = RowOrder(store.index("train"), settings)
    rows_in_epoch = order.rows_in(1)
    muon_flops = sum(orthogonalising_flops(each.shape) for each in _muon_matrices(drafter, settings))
    return Account(
        parameters=sum(each.numel() for each in drafter.parameters()),
        steps=settings.steps,
        steps_per_epoch=math.ceil(rows_in_epoch / settings.rows_per_step),
        tokens_per_epoch=order.tokens_per_epoch,
        tokens=order.tokens_per_epoch * settings.steps * settings.rows_per_step // rows_in_epoch,
        flops_per_step=round(settings.rows_per_step * row_flops + muon_flops),
        peak_memory_bytes=pass_bytes + _other_bytes(drafter, settings, row, device, workers),
        device=device.type,
        workers=workers,
    )


def _traced_passes(
    store: Store, settings: ResolvedSettings, row: PackedRow, device: torch.device, workers: int
) -> tuple[float, int]:
    """A row's FLOPs; and the peak bytes of the frozen ends, the weights in use, their gradients and activations."""
    target, dtype = store.manifest.target, compute_dtype(device, settings.precision)
    config = drafter_config(settings, target)
    is_fused = uses_flex_attention(settings, device)
    decoder = StateDecoder(store, config.layers, _CPU, control=config.control)
    row.documents[0].codec.prepare(_CPU)  # now, so that it keeps real tables
    with torch.device("meta"):
        drafter = DRAFTERS[settings.drafter](config)
    with tracing() as trace:
        # Several workers compute with copies of the weights, which they gather in the type of the products.
        weight_dtype = dtype if workers > 1 else torch.float32
        weights = {name: torch.empty(each.shape, dtype=weight_dtype) for name, each in drafter.state_dict().items()}
        drafter.load_state_dict(weights | {"input_scale": weights["input_scale"].float()}, assign=True)
        embedding = Embedding(torch.empty(target.vocab_size, target.width, dtype=dtype))
        head_class = _GpuHead if device.type == "cuda" else Head
        head_weight = embedding.weight if target.tied_head else torch.empty_like(embedding.weight)
        head = drafter.own_head(head_class(head_weight, None, target.logit_scale, target.logit_cap))
        del head_weight
        attention = _fused_attention if is_fused else plain_attention
        forward = ForwardPass(
            settings, decoder, drafter, attention, embedding, head, HeadLoss(), compiles(settings, device)
        )
        if settings.rows_per_step > workers:  # a later row meets the gradients of the one before
            for parameter in drafter.parameters():
                parameter.grad = torch.empty_like(parameter)
        result = forward(1, row)
        (result.loss * result.weight).sum().backward()
    return trace.flops + is_fused * attention_flops(row.blocks, config), trace.peak_bytes


def _other_bytes(
    drafter: Drafter, settings: ResolvedSettings, row: PackedRow, device: torch.device, workers: int
) -> int:
    """What a worker holds beside that: the optimiser's state, its slice of the weights, and the rows read ahead."""
    parameters = sum(each.numel() for each in drafter.parameters())
    under_muon = sum(each.numel() for each in _muon_matrices(drafter, settings))
    float32_values = under_muon + 2 * (parameters - under_muon)  # one moment each, or AdamW's two
    if workers > 1:
        float32_values += 2 * parameters  # the weights and their reduced gradients
    total = 4 * float32_values // workers

    if workers > 1 and settings.fsdp:  # only two layers are gathered at a time
        layer = sum(each.numel() for each in drafter.layers[0].parameters())
        copies = 2 if settings.rows_per_step > workers else 1  # nor do whole gradients wait for a later row
        itemsize = compute_dtype(device, settings.precision).itemsize
        total -= max(0, len(drafter.layers) - 2) * layer * copies * itemsize

    stored = sum(each.nbytes for document in row.documents for each in document.encoded)
    return total + stored * (settings.prefetch + 1) * math.ceil(settings.rows_per_step / workers)


def _muon_matrices(drafter: Drafter, settings: ResolvedSettings) -> list[Tensor]:
    return [drafter.get_parameter(name) for name in matrix_names(drafter) if settings.optimizer == "muon"]


class _GpuHead(Head):
    """A traced tensor says that it is on the CPU."""

    @property
    def chunk_rows(self) -> int:
        return max(1, GPU_CHUNK_LOGITS // len(self.weight))


def _fused_attention(blocks: Blocks, pattern: AttentionPattern) -> Attend:
    """Stands for FlexAttention, which cannot be traced without a GPU. It keeps the same tensors, and counts no FLOP."""

    def attend(query: Tensor, key: Tensor, value: Tensor, context_key: Tensor, context_value: Tensor) -> Tensor:
        keys = torch.cat([context_key, key.flatten(0, 1)])
        values = torch.cat([context_value, value.flatten(0, 1)])
        heads_first = [each[None].transpose(1, 2) for each in (query.flatten(0, 1), keys, values)]
        result = F.scaled_dot_product_attention(heads_first[0], heads_first[1], heads_first[2], enable_gqa=True)
        return result.squeeze(0).transpose(0, 1).reshape(query.shape)

    return attend


def _scaled(amount: float, unit: str) -> str:
    power = min(int(math.log10(amount)) // 3, 5)
    return f"{amount / 1000**power:,.1f} {['', 'k', 'M', 'G', 'T', 'P'][power]}{unit}"
