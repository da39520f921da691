"""One optimiser step: rows in, updated weights and a tally out."""

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from dflash_shared.errors import DFlashError
from dflash_shared.store.reader import Store
from dflash_shared.terminal import note
from dflash_train.data.batches import PackedRow
from dflash_train.data.states import StateDecoder
from dflash_train.data.streams import Stream, torch_generator
from dflash_train.drafter.attention import Attention, padded_flex_attention, plain_attention
from dflash_train.drafter.kinds import DRAFTERS
from dflash_train.drafter.model import Drafter
from dflash_train.loss.losses import HeadLoss
from dflash_train.runtime.onednn import faster_products
from dflash_train.runtime.precision import compute_dtype
from dflash_train.runtime.ranks import ALONE, Ranks, local_shard, placed_like, whole
from dflash_train.settings import ResolvedSettings
from dflash_train.training.forward import ForwardPass
from dflash_train.training.optimizers import Optimizer
from dflash_train.training.parallel import communicate_after_backward, compile_parts, shard
from dflash_train.training.resolve import drafter_config
from dflash_train.training.schedules import learning_rate
from dflash_train.training.warm_start import take_weights

_MOST_SKIPPED = 3  # steps in a row; more is divergence, and not one bad batch


@dataclass(frozen=True)
class StepResult:
    """Of the whole group. If the loss or the norm is not finite, the step was skipped."""

    loss: float
    grad_norm: float
    correct: list[int]  # by slot
    labelled: list[int]
    tokens: int
    flops: float  # that the forward and backward passes needed


def compiles(settings: ResolvedSettings, device: torch.device) -> bool:
    return device.type == "cuda" if settings.compile is None else settings.compile


def uses_flex_attention(settings: ResolvedSettings, device: torch.device) -> bool:
    can_compile = device.type == "cuda" and settings.head_dim >= 16
    return settings.flex_attention and can_compile


class Trainer:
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
        self.drafter = _initial_drafter(store, settings, start).to(device)
        compiled = compiles(settings, device)
        if compiled:
            compile_parts(self.drafter)
        self.embedding, head = store.embedding_and_head(device, self.dtype)
        self.head = self.drafter.own_head(head)
        if ranks.world_size > 1:
            shard(self.drafter, ranks, device, self.dtype, save_memory=settings.fsdp)
        self.optimizer = Optimizer(self.drafter, settings, ranks, self.dtype, compiled=compiled)
        config = self.drafter.config
        self.forward = ForwardPass(
            settings=settings,
            decoder=StateDecoder(store, config.layers, device, control=config.control, compiled=compiled),
            drafter=self.drafter,
            attention=_attention(settings, device),
            embedding=self.embedding,
            head=self.head,
            head_loss=HeadLoss(settings.max_anchors * config.drafted if compiled else None),
            pads_rows=compiled,
        )
        self._skipped = 0

    def step(self, step: int, rows: list[PackedRow]) -> StepResult:
        with faster_products(self.device, self.dtype, self.drafter.config.width):
            return self._step(step, rows)

    def _step(self, step: int, rows: list[PackedRow]) -> StepResult:
        tallies = [self._backward(step, row, is_last=row is rows[-1]) for row in rows]
        own = {name: torch.stack([each[name] for each in tallies]).sum(0) for name in tallies[0]}
        totals = self._totals(own | {"squared_norm": self._squared_norm()})

        # The loss is a weighted mean over the whole step, and streak weights are known only now.
        weight = totals["weight"].item() or math.nan
        loss = totals["weighted_loss"].item() / weight
        scale = self.ranks.world_size / weight  # the gradients are means over the ranks
        norm = scale * math.sqrt(totals["squared_norm"])
        if math.isfinite(loss + norm):
            clipping = min(1.0, (self.settings.clip or math.inf) / (norm + 1e-6))
            self.optimizer.step(learning_rate(step, self.settings), scale * clipping)
            self._skipped = 0
        else:
            self._skip(step)
        self.drafter.zero_grad()
        correct, labelled = (totals[name].long().tolist() for name in ("correct", "labelled"))
        return StepResult(loss, norm, correct, labelled, int(totals["tokens"]), totals["flops"].item())

    def _backward(self, step: int, row: PackedRow, *, is_last: bool) -> dict[str, Tensor]:
        """Add a row's gradients to the drafter's. Returns the row's sums, which stay on the device."""
        if self.ranks.world_size > 1:
            communicate_after_backward(self.drafter, wanted=is_last or self.settings.fsdp)
        result = self.forward(step, row)
        weighted_loss = (result.loss * result.weight).sum()
        (weighted_loss * row.is_real).backward()
        tally = {
            "weighted_loss": weighted_loss.detach(),
            "weight": result.weight.sum(),
            "correct": result.correct.sum(0),
            "labelled": row.blocks.labelled.sum(0).to(self.device),
            "tokens": weighted_loss.new_full((), len(row.blocks.positions)),
            "flops": weighted_loss.new_full((), row.flops),
        }
        return {name: each * row.is_real for name, each in tally.items()}

    def _squared_norm(self) -> Tensor:
        """Of the part of the gradient that this rank holds."""
        gradients = [local_shard(each.grad) for each in self.drafter.parameters() if each.grad is not None]
        return torch.nn.utils.get_total_norm(gradients).square()

    def _totals(self, own: dict[str, Tensor]) -> dict[str, Tensor]:
        """Sums over the ranks, on the host. They travel as one tensor, so a step waits for its device only once."""
        together = self.ranks.all_reduce(torch.cat([each.flatten().float() for each in own.values()])).cpu()
        return dict(zip(own, together.split([each.numel() for each in own.values()]), strict=True))

    def _skip(self, step: int) -> None:
        self._skipped += 1
        if self._skipped == min(_MOST_SKIPPED, self.settings.steps):
            raise DFlashError(f"the loss or its gradient is not finite at step {step}; lower --lr, with a new --out")
        if self.ranks.is_leader:
            note(f"warning: step {step} is skipped, because its loss or gradient is not finite")

    def weights(self) -> dict[str, Tensor]:
        """The full weights, gathered on every rank. Every rank must call this."""
        return {name: whole(each) for name, each in self.drafter.state_dict().items()}

    def set_weight(self, name: str, value: Tensor) -> None:
        own = self.drafter.state_dict()[name]
        own.copy_(placed_like(value, own))

    def plain_drafter(self) -> Drafter:
        """A drafter with the present weights that is neither sharded nor compiled. Every rank must call this."""
        return DRAFTERS[self.settings.drafter].from_weights(self.drafter.config, self.weights())


def _initial_drafter(store: Store, settings: ResolvedSettings, start: Drafter | None) -> Drafter:
    """On the CPU, so that every device starts from the same weights."""
    with torch.device("meta"):  # torch's own initial values would be drawn for nothing
        drafter = DRAFTERS[settings.drafter](drafter_config(settings, store.manifest.target))
    generator = torch_generator(torch.device("cpu"), settings.seed, Stream.WEIGHTS)
    drafter.to_empty(device="cpu").initialise(generator, *store.mean_and_std(settings.layers))
    if start:
        take_weights(drafter, start)
    return drafter


def _attention(settings: ResolvedSettings, device: torch.device) -> Attention:
    if not uses_flex_attention(settings, device):
        return plain_attention
    return partial(padded_flex_attention, token_budget=settings.token_budget, max_anchors=settings.max_anchors)
