"""The trainer: it holds a drafter and its optimiser, and takes one optimiser step from some rows at a time."""

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from dflash_shared.store.reader import Store
from dflash_shared.target_head import Embedding
from dflash_shared.terminal import note
from dflash_train.data.batches import PackedRow
from dflash_train.data.states import StateDecoder
from dflash_train.data.streams import Stream, torch_generator
from dflash_train.drafter.attention import Attention, padded_flex_attention, plain_attention
from dflash_train.drafter.kinds import DRAFTERS
from dflash_train.drafter.local_start import add_local_attention
from dflash_train.drafter.model import Drafter
from dflash_train.loss.losses import HeadLoss
from dflash_train.runtime.precision import compute_dtype
from dflash_train.runtime.ranks import ALONE, Ranks, local_shard, placed_like, whole
from dflash_train.settings import ResolvedSettings
from dflash_train.training.divergence import diverged
from dflash_train.training.float8 import convert_to_float8
from dflash_train.training.forward import ForwardPass
from dflash_train.training.optimizers import Optimizer
from dflash_train.training.parallel import communicate_after_backward, compile_parts, shard
from dflash_train.training.resolve import drafter_config
from dflash_train.training.schedules import learning_rate
from dflash_train.training.tally import Tally, row_tally, sum_over_ranks
from dflash_train.training.warm_start import take_weights

_MOST_SKIPPED = 3  # one after another; that many is divergence, and not one bad batch
_SMALLEST_FLEX_HEAD = 16  # FlexAttention's kernel does not compile for a smaller head size


@dataclass(frozen=True)
class StepResult:
    """A step's figures over all ranks. If the loss or the norm is not finite, the step was skipped."""

    loss: float
    grad_norm: float  # before clipping
    correct: list[int]  # by slot
    labelled: list[int]  # by slot
    tokens: int
    flops: float  # that the forward and backward passes needed


class Trainer:
    """One rank's part of the training. `start` is the drafter of `--init`, whose weights it begins with."""

    def __init__(
        self,
        store: Store,
        settings: ResolvedSettings,
        device: torch.device,
        ranks: Ranks = ALONE,
        start: Drafter | None = None,
    ) -> None:
        self.settings = settings
        self.device = device
        self.ranks = ranks
        self.dtype = compute_dtype(device, settings.precision)
        self.skipped = 0  # steps since the last that was taken

        self.embedding, target_head = store.embedding_and_head(device, self.dtype)
        self.drafter = _initial_drafter(store, settings, self.embedding, start).to(device)
        if settings.precision == "float8":
            convert_to_float8(self.drafter, emulate=device.type == "cpu")
        compiled = compiles(settings, device)
        if compiled:
            compile_parts(self.drafter)
        self.head = self.drafter.own_head(target_head)  # before sharding, since it may read whole weights
        if ranks.world_size > 1:
            shard(self.drafter, ranks, device, self.dtype, save_memory=settings.fsdp)
        self.optimizer = Optimizer(self.drafter, settings, ranks, self.dtype, compiled=compiled)

        config = self.drafter.config
        most_labelled_slots = settings.max_anchors * config.drafted
        self.forward = ForwardPass(
            settings=settings,
            decoder=StateDecoder(store, config.layers, device, control=config.control, compiled=compiled),
            drafter=self.drafter,
            attention=_attention(settings, device),
            embedding=self.embedding,
            head=self.head,
            head_loss=HeadLoss(most_labelled_slots) if compiled else HeadLoss(),
            pads_rows=compiled,
        )

    def step(self, step: int, rows: list[PackedRow]) -> StepResult:
        """Take one optimiser step. Every rank must call this, each with its own share of the step's rows."""
        tallies = [self._accumulate_gradients(step, row, is_last=row is rows[-1]) for row in rows]
        total, squared_norm = sum_over_ranks(tallies, self._own_squared_norm(), self.ranks)

        # The loss is a weighted mean over the whole step. Streak weights depend on the drafter's outputs, so their
        # sum is known only here, and the gradients have yet to be divided by it.
        total_weight = total.weight.item()
        if total_weight == 0:
            total_weight = math.nan  # there is no mean, so the step is skipped
        loss = total.weighted_loss.item() / total_weight
        gradient_scale = self.ranks.world_size / total_weight  # FSDP averaged over the ranks, where we want the sum
        grad_norm = gradient_scale * math.sqrt(squared_norm)

        if math.isfinite(loss + grad_norm):
            self.optimizer.step(learning_rate(step, self.settings), gradient_scale * self._clip_factor(grad_norm))
            self.skipped = 0
        else:
            self._skip(step)
        self.drafter.zero_grad()
        self.ranks.progress.step_taken()
        return StepResult(
            loss=loss,
            grad_norm=grad_norm,
            correct=total.correct.long().tolist(),
            labelled=total.labelled.long().tolist(),
            tokens=int(total.tokens),
            flops=total.flops.item(),
        )

    def _accumulate_gradients(self, step: int, row: PackedRow, *, is_last: bool) -> Tally:
        """Run one row's forward and backward passes, which add its gradients to the drafter's."""
        if self.ranks.world_size > 1:
            communicate_after_backward(self.drafter, wanted=is_last or self.settings.fsdp)
        result = self.forward(step, row)  # decodes and noises the states, then runs the drafter and the loss
        weighted_loss = (result.loss * result.weight).sum()
        # A rank without a real row adds zeros, but must still take part in the backward pass's collectives.
        (weighted_loss * row.is_real).backward()
        self.ranks.progress.made()
        return row_tally(row, result, weighted_loss)

    def _own_squared_norm(self) -> Tensor:
        """Return the squared norm of the part of the gradient that this rank holds."""
        gradients = [local_shard(weight.grad) for weight in self.drafter.parameters() if weight.grad is not None]
        return torch.nn.utils.get_total_norm(gradients).square()

    def _clip_factor(self, grad_norm: float) -> float:
        if not self.settings.clip:
            return 1.0
        return min(1.0, self.settings.clip / (grad_norm + 1e-6))

    def _skip(self, step: int) -> None:
        """Leave out a step, in the hope that only its batch was bad. A later step must show that it was."""
        self.skipped += 1
        if self.skipped == _MOST_SKIPPED or step == self.settings.steps:
            raise diverged(step, "the loss or its gradient is not finite")
        if self.ranks.is_leader:
            note(f"warning: step {step} is skipped, because its loss or gradient is not finite")

    def weights(self) -> dict[str, Tensor]:
        """Gather the full weights on every rank. Every rank must call this."""
        return {name: whole(weight) for name, weight in self.drafter.state_dict().items()}

    def set_weight(self, name: str, value: Tensor) -> None:
        """Copy this rank's part of a full tensor into the weight of that name."""
        weight = self.drafter.state_dict()[name]
        weight.copy_(placed_like(value, weight))

    def plain_drafter(self) -> Drafter:
        """Build a drafter with the present weights that is neither sharded nor compiled. Every rank must call this."""
        return DRAFTERS[self.settings.drafter].from_weights(self.drafter.config, self.weights())


def compiles(settings: ResolvedSettings, device: torch.device) -> bool:
    if settings.compile is None:
        return device.type == "cuda"
    return settings.compile


def uses_flex_attention(settings: ResolvedSettings, device: torch.device) -> bool:
    return settings.flex_attention and device.type == "cuda" and settings.head_dim >= _SMALLEST_FLEX_HEAD


def _attention(settings: ResolvedSettings, device: torch.device) -> Attention:
    if not uses_flex_attention(settings, device):
        return plain_attention
    return partial(padded_flex_attention, token_budget=settings.token_budget, max_anchors=settings.max_anchors)


def _initial_drafter(store: Store, settings: ResolvedSettings, embedding: Embedding, start: Drafter | None) -> Drafter:
    """Build the drafter on the CPU, so that all devices start from the same weights, within rounding."""
    config = drafter_config(settings, store.manifest.target)
    with torch.device("meta"):  # torch's own initial values would be drawn for nothing
        drafter = DRAFTERS[settings.drafter](config)
    drafter.to_empty(device="cpu")
    generator = torch_generator(torch.device("cpu"), settings.seed, Stream.WEIGHTS)
    mean, std = store.mean_and_std(settings.layers)
    drafter.initialise(generator, mean, std)
    if start:
        take_weights(drafter, start)
    elif settings.local_start:
        add_local_attention(drafter, embedding, mean)
    return drafter
