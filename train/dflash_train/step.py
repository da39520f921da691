"""One optimiser step: rows in, updated weights and a tally out."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from dflash_shared.errors import DFlashError
from dflash_shared.store.reader import Store
from dflash_train.attention import Attention, padded_flex_attention, plain_attention
from dflash_train.batches import Row
from dflash_train.losses import slot_losses
from dflash_train.model import Drafter
from dflash_train.optimizers import Optimizer
from dflash_train.precision import autocast, compute_dtype
from dflash_train.resolve import drafter_config
from dflash_train.schedules import learning_rate
from dflash_train.settings import ResolvedSettings
from dflash_train.states import StateDecoder
from dflash_train.streams import Stream, torch_generator
from dflash_train.weights import decay_weights, streak_weights


@dataclass(frozen=True)
class RowResult:
    """All `[blocks, slots]`, and zero where a slot has no label."""

    loss: Tensor
    weight: Tensor
    correct: Tensor


@dataclass(frozen=True)
class StepResult:
    loss: float
    grad_norm: float
    correct: Tensor  # [slots]
    labelled: Tensor  # [slots]
    tokens: int


class Trainer:
    def __init__(self, store: Store, settings: ResolvedSettings, device: torch.device) -> None:
        self.settings = settings
        self.device = device
        self.drafter = Drafter(drafter_config(settings, store.manifest.target))
        # On the CPU, so that every device starts from the same weights.
        generator = torch_generator(torch.device("cpu"), settings.seed, Stream.WEIGHTS)
        self.drafter.initialise(generator, *store.spread(settings.layers))
        self.drafter.to(device)
        self.optimizer = Optimizer(self.drafter, settings)
        self.embedding, self.head = store.ends(device, compute_dtype(device))
        self.decoder = StateDecoder(store, self.drafter.config, device)
        self.attention: Attention = plain_attention
        if device.type == "cuda" and settings.head_dim >= 16:  # the least that FlexAttention compiles for
            self.attention = partial(
                padded_flex_attention, token_budget=settings.token_budget, max_anchors=settings.max_anchors
            )

    def step(self, step: int, rows: list[Row]) -> StepResult:
        total = weight = correct = torch.zeros((), device=self.device)
        for row in rows:
            result = self.forward(step, row)
            weighted = (result.loss * result.weight).sum()
            weighted.backward()
            total, weight = total + weighted.detach(), weight + result.weight.sum()
            correct = correct + result.correct.sum(0)
        # The loss is a weighted mean over the whole step, and streak weights are known only now.
        gradients = [each.grad for each in self.drafter.parameters() if each.grad is not None]
        for gradient in gradients:
            gradient /= weight
        norm = torch.nn.utils.clip_grad_norm_(self.drafter.parameters(), self.settings.clip or torch.inf)
        loss = total / weight
        if not (loss + norm).isfinite():
            raise DFlashError(f"the loss or its gradient is not finite at step {step}; lower --lr, with a new --out")
        self.optimizer.step(learning_rate(step, self.settings))
        return StepResult(
            loss=loss.item(),
            grad_norm=norm.item(),
            correct=correct.cpu(),
            labelled=torch.cat([row.blocks.labelled for row in rows]).sum(0),
            tokens=sum(len(row.blocks.positions) for row in rows),
        )

    def forward(self, step: int, row: Row) -> RowResult:
        settings = self.settings
        states = torch.cat([self.decoder.noised(document, step, settings) for document in row.documents])
        blocks = row.blocks.to(self.device)
        with autocast(self.device):
            hidden = self.drafter(states, blocks, self.embedding, self.attention)
        labelled = blocks.labelled
        teacher = {name: rows.to(self.device) for name, rows in row.teacher.items()}
        slots = slot_losses(hidden[labelled], self.head, blocks.tokens[labelled], teacher)

        def by_block(values: Tensor) -> Tensor:
            return values.new_zeros(labelled.shape).masked_scatter(labelled, values)

        if settings.weighting == "streak":
            weight = streak_weights(labelled, by_block(slots.label_probability), settings.streak_alpha)
        else:
            weight = decay_weights(labelled, settings.gamma)
        return RowResult(by_block(slots.loss), weight, by_block(slots.correct))
