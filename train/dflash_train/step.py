"""One optimiser step: rows in, updated weights and a tally out."""

import math
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash_shared.errors import DFlashError
from dflash_shared.store.reader import Store
from dflash_shared.terminal import note
from dflash_train.attention import Attention, padded_flex_attention, plain_attention
from dflash_train.batches import Row
from dflash_train.group import ALONE, Group, placed_like, whole
from dflash_train.kinds import DRAFTERS
from dflash_train.losses import Objective, Slots, ThroughHead, compiled_slot_losses, slot_losses
from dflash_train.model import Drafter
from dflash_train.optimizers import Optimizer
from dflash_train.parallel import accumulating, compile_parts, distribute
from dflash_train.precision import autocast, compute_dtype
from dflash_train.resolve import drafter_config
from dflash_train.schedules import learning_rate
from dflash_train.settings import ResolvedSettings
from dflash_train.states import StateDecoder
from dflash_train.streams import Stream, torch_generator
from dflash_train.warm_start import take_weights
from dflash_train.weighting import slot_weights

_MOST_SKIPPED = 3  # steps in a row; more is divergence, and not one bad batch


@dataclass(frozen=True)
class RowResult:
    """All `[blocks, slots]`, and zero where a slot has no label."""

    loss: Tensor
    weight: Tensor
    correct: Tensor


@dataclass(frozen=True)
class StepResult:
    """Of the whole group. If the loss or the norm is not finite, the step was skipped."""

    loss: float
    grad_norm: float
    correct: list[int]  # by slot
    labelled: list[int]
    tokens: int


class Trainer:
    def __init__(
        self,
        store: Store,
        settings: ResolvedSettings,
        device: torch.device,
        group: Group = ALONE,
        start: Drafter | None = None,
    ) -> None:
        self.settings, self.device, self.group = settings, device, group
        self.is_sharded = settings.fsdp and group.size > 1
        self.is_compiled = device.type == "cuda" if settings.compile is None else settings.compile
        with torch.device("meta"):  # torch's own initial values would be drawn for nothing
            self.drafter = DRAFTERS[settings.drafter](drafter_config(settings, store.manifest.target))
        # On the CPU, so that every device starts from the same weights.
        generator = torch_generator(torch.device("cpu"), settings.seed, Stream.WEIGHTS)
        self.drafter.to_empty(device="cpu").initialise(generator, *store.spread(settings.layers))
        if start:
            take_weights(self.drafter, start)
        self.drafter.to(device)
        self._through_head: ThroughHead = slot_losses
        if self.is_compiled:
            compile_parts(self.drafter)
            self._through_head = compiled_slot_losses(settings.max_anchors * self.drafter.config.drafted)
        self._model = distribute(self.drafter, group, device, sharded=self.is_sharded)
        self.dtype = compute_dtype(device, settings.precision)
        self.optimizer = Optimizer(self.drafter, settings, group, self.dtype)
        self.embedding, self.head = store.ends(device, self.dtype)
        self.decoder = StateDecoder(store, self.drafter.config, device)
        self.attention: Attention = plain_attention
        if device.type == "cuda" and settings.head_dim >= 16:  # the least that FlexAttention compiles for
            self.attention = partial(
                padded_flex_attention, token_budget=settings.token_budget, max_anchors=settings.max_anchors
            )
        self._skipped = 0

    def step(self, step: int, rows: list[Row]) -> StepResult:
        size = 1 + self.drafter.config.drafted
        tally = torch.zeros(3 + 2 * size, device=self.device)
        for row in rows:
            with accumulating(self._model, last=row is rows[-1]):
                result = self.forward(step, row)
                weighted = (result.loss * result.weight).sum()
                (weighted * row.counts).backward()
            sums = torch.stack(
                [weighted.detach(), result.weight.sum(), torch.full_like(tally[0], len(row.blocks.positions))]
            )
            tally += row.counts * torch.cat([sums, result.correct.sum(0), row.blocks.labelled.sum(0).to(self.device)])
        gradients = [each.grad for each in self.drafter.parameters() if each.grad is not None]
        raw_norm = whole(torch.nn.utils.get_total_norm(gradients)).item()
        total, weight, tokens, *by_slot = self.group.total(tally).tolist()
        # The loss is a weighted mean over the whole step, and streak weights are known only now.
        scale = self.group.size / weight if weight else math.nan
        loss, norm = total * scale / self.group.size, raw_norm * scale
        if math.isfinite(loss + norm):
            torch._foreach_mul_(gradients, scale * min(1.0, (self.settings.clip or math.inf) / (norm + 1e-6)))
            self.optimizer.step(learning_rate(step, self.settings))
            self._skipped = 0
        else:
            self._skip(step)
        self.drafter.zero_grad()
        counts = list(map(round, by_slot))
        return StepResult(loss, norm, counts[:size], counts[size:], round(tokens))

    def _skip(self, step: int) -> None:
        self._skipped += 1
        if self._skipped == min(_MOST_SKIPPED, self.settings.steps):
            raise DFlashError(f"the loss or its gradient is not finite at step {step}; lower --lr, with a new --out")
        if self.group.leads:
            note(f"warning: step {step} is skipped, because its loss or gradient is not finite")

    def forward(self, step: int, row: Row) -> RowResult:
        settings, row = self.settings, row.to(self.device)
        states = torch.cat([self.decoder.noised(document, step, settings) for document in row.documents])
        blocks = row.blocks
        if self.is_compiled:  # to one shape, so that nothing is compiled twice
            blocks = blocks.padded(settings.token_budget, settings.max_anchors)
            states = F.pad(states, (0, 0, 0, 0, 0, settings.token_budget - len(states)))
        with autocast(self.device, self.dtype):
            hidden = self._model(states, blocks, self.embedding, self.attention)
        labelled, head = row.blocks.labelled, self.head if row.vocabulary is None else self.head.of(row.vocabulary)

        def by_block(values: Tensor) -> Tensor:
            return values.new_zeros(labelled.numel()).index_copy(0, row.slots, values).view_as(labelled)

        def weigh(label_probability: Tensor) -> Tensor:
            return slot_weights(labelled, by_block(label_probability), settings).flatten()[row.slots]

        objective = Objective(settings.loss == "tv", settings.ce_share)
        slots = Slots(hidden.flatten(0, 1).index_select(0, row.slots), row.labels, row.teacher, objective)
        found = self.drafter.losses(slots, row.blocks.tokens.flatten()[row.slots - 1], head, self._through_head, weigh)
        return RowResult(*map(by_block, (found.loss, weigh(found.label_probability), found.correct)))

    def weights(self) -> dict[str, Tensor]:
        """The full weights, gathered on every rank. Every rank must call this."""
        return {name: whole(each) for name, each in self.drafter.state_dict().items()}

    def set_weight(self, name: str, value: Tensor) -> None:
        own = self.drafter.state_dict()[name]
        own.copy_(placed_like(value, own))

    def plain_drafter(self) -> Drafter:
        """A drafter with the present weights that is neither sharded nor compiled. Every rank must call this."""
        return DRAFTERS[self.settings.drafter].from_weights(self.drafter.config, self.weights())
