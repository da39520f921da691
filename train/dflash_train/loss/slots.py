"""What goes into the loss and what comes out of it. A slot is a place in a block, where one token is drafted."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields

from torch import Tensor


@dataclass(frozen=True)
class Objective:
    """What a pass through the head computes. The default is the KL divergence from the teacher, and nothing more."""

    tv: bool = False  # use total variation in place of KL
    tv_scale: float = 1.0  # 2 makes total variation the L1 distance
    ce_share: float = 0.0  # mix in this share of cross-entropy to the label
    overlap: bool = False  # also return `SlotLosses.overlap`
    candidates: int = 0  # also return this many `SlotLosses.candidates`


@dataclass(frozen=True)
class Slots:
    """The labelled slots of a row.

    `teacher` holds one of three things:
    - `teacher_ids` [slots, k] and `teacher_logprobs` [slots, k + 1]: the target's k likeliest tokens, and a last
      bucket with the probability of all other tokens together.
    - `final_hidden` [slots, width]: the target's last state, from which the head gives its exact distribution.
    - Nothing. The loss is then cross-entropy to the labels.

    Labels and teacher ids index the rows of the head. They are token ids only if the head is whole, not a sample.
    """

    hidden: Tensor  # [slots, width], the drafter's output
    labels: Tensor  # [slots]
    teacher: Mapping[str, Tensor]
    objective: Objective = field(default_factory=Objective)
    multiplicity: Tensor | None = None  # if the head is a sample: how many tokens each of its rows stands for


@dataclass(frozen=True)
class SlotLosses:
    """The results, with one row for each slot. Only `loss` carries a gradient."""

    loss: Tensor  # not yet weighted
    label_probability: Tensor  # the drafter's
    correct: Tensor  # whether the label has the highest logit
    overlap: Tensor  # if the objective asks: 1 - total variation, the chance that a sampled draft is accepted
    candidates: Tensor  # the likeliest rows of the head, as many as the objective asks for
    log_normaliser: Tensor  # the log of the softmax's denominator; from a sample of the head, its estimate

    def at(self, places: Tensor) -> "SlotLosses":
        """Keep the results of only these slots."""
        return SlotLosses(*(getattr(self, each.name).index_select(0, places) for each in fields(self)))
