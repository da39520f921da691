"""The training step: `Trainer` holds a drafter and its optimiser, and takes one optimiser step at a time.

1. For each of this rank's packed sequences, run the forward and backward passes. The gradients accumulate.
2. Sum the loss, its weights and the gradient's squared norm over the ranks. Only here does a step wait for its device.
3. Normalise, clip and apply the gradients, or skip the step if they are not finite.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dflash_shared.store.reader import Store
from dflash_shared.target_head import Embedding, LMHead
from dflash_shared.terminal import note
from dflash_train.data.batches import PackedSequence
from dflash_train.data.states import StateDecoder
from dflash_train.data.streams import Stream, torch_generator
from dflash_train.drafter.attention import Attention, padded_flex_attention, plain_attention
from dflash_train.drafter.finite import NotFinite
from dflash_train.drafter.kinds import DRAFTERS
from dflash_train.drafter.model import BlockOutputs, Drafter, LossInputs, add_local_attention
from dflash_train.loss.distances import Objective, Slots
from dflash_train.loss.losses import HeadLoss, slot_weights
from dflash_train.optim.optimizers import Optimizer
from dflash_train.run.resolve import drafter_config
from dflash_train.runtime.devices import autocast, compute_dtype
from dflash_train.runtime.ranks import ALONE, Ranks, full_tensor, local_shard, placed_like
from dflash_train.schedules import learning_rate
from dflash_train.settings import ResolvedSettings
from dflash_train.training.parallel import compile_parts, convert_to_float8, shard

_MAX_SKIPPED = 3  # consecutive steps; that many is divergence, and not one bad batch
_INITIAL_LOGIT_STD = 0.75  # at most
_MIN_FLEX_HEAD_DIM = 16  # FlexAttention's kernel does not compile for a smaller head dimension


@dataclass(frozen=True)
class ForwardResult:
    """Each tensor is `[blocks, 1 + drafted]`, and zero where a slot has no label."""

    loss: Tensor
    weight: Tensor
    correct: Tensor


@dataclass
class ForwardPass:
    """Decodes and noises a packed sequence's states, runs the drafter, and gives each slot's loss and weight.

    The trainer runs it on real tensors, and the cost estimate on fake ones.
    """

    settings: ResolvedSettings
    decoder: StateDecoder
    drafter: Drafter
    attention: Attention
    embedding: Embedding
    lm_head: LMHead  # the drafter's `own_lm_head`, in the compute dtype and on the drafter's device
    head_loss: HeadLoss
    pads: bool  # to one shape, so that nothing is compiled twice

    def __call__(self, step: int, sequence: PackedSequence) -> ForwardResult:
        settings, drafter, device = self.settings, self.drafter, self.lm_head.weight.device
        sequence = sequence.mapped(lambda tensor: tensor.to(device))
        labelled, places = sequence.blocks.labelled, sequence.label_indices
        blocks = sequence.blocks.padded(settings.token_budget, settings.max_anchors) if self.pads else sequence.blocks

        with autocast(device, self.lm_head.weight.dtype):
            # The states reached the device as they were stored. Here they are decoded, and get this step's noise.
            states = self.decoder.noised(sequence.documents, step, settings, len(blocks.positions))
            hidden = drafter(states, blocks, self.embedding, self.attention)
        outputs = BlockOutputs(hidden, blocks, states, self.embedding) if drafter.kind.reads_block_outputs else None
        hidden = hidden.flatten(0, 1).index_select(0, places)  # [labelled slots, hidden size]
        del states  # frees them before the loss makes its logits

        def by_block(values: Tensor) -> Tensor:
            """Spread one value for each labelled slot over `[blocks, 1 + drafted]`, with zeros at the other slots."""
            return values.new_zeros(labelled.numel()).index_copy(0, places, values).view_as(labelled)

        def weigh(label_probability: Tensor) -> Tensor:
            return slot_weights(labelled, by_block(label_probability), settings).flatten()[places]

        tv_scale = 2.0 if settings.loss == "l1" else 1.0
        objective = Objective(tv=settings.loss in ("tv", "l1"), tv_scale=tv_scale, ce_share=settings.ce_share)
        inputs = LossInputs(
            slots=Slots(hidden, sequence.labels, sequence.teacher, objective, sequence.multiplicity),
            places=places,
            previous=sequence.blocks.tokens.flatten()[places - 1],
            lm_head=self.lm_head if sequence.vocabulary is None else self.lm_head.restricted_to(sequence.vocabulary),
            head_loss=self.head_loss,
            weigh=weigh,
            settings=settings,
            block_outputs=outputs,
        )
        losses = drafter.losses(inputs)
        return ForwardResult(by_block(losses.loss), by_block(weigh(losses.label_probability)), by_block(losses.correct))


@dataclass(frozen=True)
class StepResult:
    """A step's figures over all ranks. If the loss or the norm is not finite, the step was skipped."""

    loss: float
    grad_norm: float  # before clipping
    correct: list[int]  # by slot
    labelled: list[int]  # by slot
    tokens: int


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

        self.embedding, target_head = store.embedding_and_lm_head(device, self.dtype)
        self.drafter = _initial_drafter(store, settings, self.embedding, target_head, start).to(device)
        if settings.precision == "float8":
            convert_to_float8(self.drafter, emulate=device.type == "cpu")
        compiled = compiles(settings, device)
        if compiled:
            compile_parts(self.drafter)
        self.lm_head = self.drafter.own_lm_head(target_head)  # before sharding, since it may read full weights
        if ranks.world_size > 1:
            shard(self.drafter, ranks, device, self.dtype, save_memory=settings.fsdp)
        self.optimizer = Optimizer(self.drafter, settings, ranks, self.dtype, compiled=compiled)

        config = self.drafter.config
        attention: Attention = plain_attention
        if uses_flex_attention(settings, device):
            attention = partial(
                padded_flex_attention, token_budget=settings.token_budget, max_anchors=settings.max_anchors
            )
        self.forward = ForwardPass(
            settings=settings,
            decoder=StateDecoder(store, config.layers, device, control=config.control, compiled=compiled),
            drafter=self.drafter,
            attention=attention,
            embedding=self.embedding,
            lm_head=self.lm_head,
            head_loss=HeadLoss(settings.max_anchors * config.drafted) if compiled else HeadLoss(),
            pads=compiled,
        )

    def step(self, step: int, sequences: list[PackedSequence]) -> StepResult:
        """Take one optimiser step. Every rank must call this, each with its own share of the batch."""
        sums = [self._forward_backward(step, sequence, is_last=sequence is sequences[-1]) for sequence in sequences]
        own = {name: torch.stack([each[name] for each in sums]).sum(0) for name in sums[0]}
        gradients = [local_shard(weight.grad) for weight in self.drafter.parameters() if weight.grad is not None]
        own["squared_norm"] = torch.nn.utils.get_total_norm(gradients).square()

        # One all-reduce sums all of these over the ranks.
        joined = torch.cat([tensor.flatten().float() for tensor in own.values()])
        totals = self.ranks.all_reduce(joined).cpu().split([tensor.numel() for tensor in own.values()])
        total = dict(zip(own, totals, strict=True))

        # The loss is a weighted mean over the batch. Streak weights depend on the drafter's outputs, so their sum is
        # known only here, and the gradients have yet to be divided by it.
        total_weight = total["weight"].item() or math.nan  # with no weight there is no mean, so the step is skipped
        loss = total["weighted_loss"].item() / total_weight
        gradient_scale = self.ranks.world_size / total_weight  # FSDP averaged over the ranks, where we want the sum
        grad_norm = gradient_scale * math.sqrt(total["squared_norm"].item())

        if math.isfinite(loss + grad_norm):
            if self.settings.clip:
                gradient_scale *= min(1.0, self.settings.clip / (grad_norm + 1e-6))
            self.optimizer.step(learning_rate(step, self.settings), gradient_scale)
            self.skipped = 0
        else:  # skip it, in the hope that only its batch was bad; a later step must show that it was
            self.skipped += 1
            if self.skipped == _MAX_SKIPPED or step == self.settings.steps:
                raise diverged(step, "the loss or its gradient is not finite")
            if self.ranks.is_main:
                note(f"warning: step {step} is skipped, because its loss or gradient is not finite")
        self.drafter.zero_grad()
        self.ranks.step_done()
        return StepResult(
            loss=loss,
            grad_norm=grad_norm,
            correct=total["correct"].long().tolist(),
            labelled=total["labelled"].long().tolist(),
            tokens=int(total["tokens"]),
        )

    def _forward_backward(self, step: int, sequence: PackedSequence, *, is_last: bool) -> dict[str, Tensor]:
        """Add one sequence's gradients to the drafter's, and return its sums, which stay on the device."""
        if self.ranks.world_size > 1:
            # Gradients and gathered weights stay on this rank until its last sequence, unless --fsdp saves memory.
            sharded: Any = self.drafter
            sharded.set_requires_gradient_sync(is_last or self.settings.fsdp)
            sharded.set_reshard_after_backward(is_last or self.settings.fsdp)
        result = self.forward(step, sequence)
        weighted_loss = (result.loss * result.weight).sum()
        # A dummy adds zeros, but must still take part in the backward pass's collectives.
        (weighted_loss * sequence.is_real).backward()
        self.ranks.watchdog.reset()
        sums = {
            "weighted_loss": weighted_loss.detach(),
            "weight": result.weight.sum(),
            "correct": result.correct.sum(0),
            "labelled": sequence.blocks.labelled.sum(0).to(weighted_loss.device),
            "tokens": weighted_loss.new_full((), len(sequence.blocks.positions)),
        }
        return {name: value * sequence.is_real for name, value in sums.items()}

    def weights(self) -> dict[str, Tensor]:
        """Gather the full weights on every rank. Every rank must call this."""
        return {name: full_tensor(weight) for name, weight in self.drafter.state_dict().items()}

    def set_weight(self, name: str, value: Tensor) -> None:
        """Copy this rank's shard of a full tensor into the weight of that name."""
        weight = self.drafter.state_dict()[name]
        weight.copy_(placed_like(value, weight))


def compiles(settings: ResolvedSettings, device: torch.device) -> bool:
    return device.type == "cuda" if settings.compile is None else settings.compile


def uses_flex_attention(settings: ResolvedSettings, device: torch.device) -> bool:
    return settings.flex_attention and device.type == "cuda" and settings.head_dim >= _MIN_FLEX_HEAD_DIM


def diverged(step: int, sign: str) -> NotFinite:
    """Return the error for a run that has diverged. sign: a clause that says what showed it."""
    return NotFinite(f"{sign}, so the run diverged by step {step}; lower --lr, with a new --out")


@torch.no_grad()
def _initial_drafter(
    store: Store, settings: ResolvedSettings, embedding: Embedding, lm_head: LMHead, start: Drafter | None
) -> Drafter:
    """Build the drafter on the CPU, so that all devices start from the same weights, within rounding."""
    config = drafter_config(settings, store.manifest.target)
    with torch.device("meta"):  # torch's own initial values would be drawn for nothing
        drafter = DRAFTERS[settings.drafter](config)
    drafter.to_empty(device="cpu")
    generator = torch_generator(torch.device("cpu"), settings.seed, Stream.WEIGHTS)
    mean, std = store.mean_and_std(settings.layers)
    drafter.initialise(generator, mean, std)
    drafter.initialise_from(lm_head)
    if start:
        # The drafter keeps this store's scale of the inputs, and `fc` is divided by that. Rounded to powers of two,
        # the scale cancels exactly, so no bit of the starting drafter's function changes.
        drafter.input_scale.log2_().round_().exp2_()
        weights = start.served_weights()
        weights["fc.weight"] /= drafter.input_scale.flatten()
        drafter.load_state_dict(weights, strict=False)  # those that it lacks, such as DSpark's tables, stay random
    elif settings.local_start:
        add_local_attention(drafter, embedding, mean)
    if not start and (settings.local_start or settings.train_vocab):
        # With long rows in the LM head, random outputs would begin sure of wrong tokens. That slows a run, and a rare
        # token that the sampled softmax hardly ever draws could stay the likeliest everywhere.
        row_length = lm_head.scale * float(torch.linalg.vector_norm(lm_head.weight, dim=1).float().mean())
        drafter.norm.weight.fill_(min(1.0, _INITIAL_LOGIT_STD / row_length))
    return drafter
