"""The records through which the rest of the package deals with a kind of drafter. `kinds` gives the overview."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from dflash_shared.target_head import Embedding, Head
from dflash_train.data.blocks import Blocks
from dflash_train.drafter.config import DrafterConfig
from dflash_train.loss.losses import HeadLoss
from dflash_train.loss.slots import Slots
from dflash_train.settings import ResolvedSettings

# Takes the probability that the drafter gives each labelled slot's label, and returns each slot's weight in the loss.
Weigh = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class RowSizes:
    """The counts that a row's FLOPs depend on."""

    tokens: int
    blocks: int
    slots: int  # in all blocks together
    labelled: int  # slots that have a loss
    head_rows: int  # the size of the vocabulary, or of the row's sample of it


@dataclass(frozen=True)
class Kind:
    """The facts about a kind of drafter."""

    # Names and engines.
    title: str  # on the model card
    architecture: str  # the class that a published config names
    engines: tuple[str, ...]  # those that can serve it
    method: str = "dflash"  # the name under which vLLM and SGLang serve it

    # The published config.json. A config in which `marker_key` has a value is read as this kind.
    marker_key: str | None = None
    # The keys that it has beyond DFlash's. Those under "dflash_config" are merged with DFlash's there.
    to_keys: Callable[[DrafterConfig], dict[str, Any]] = lambda config: {}
    # The reverse: fields of `DrafterConfig`, from keys that are all at one level. It is also given the file's
    # weights, which it may rename or reshape in place to fit the module.
    from_keys: Callable[[dict[str, Any], dict[str, Tensor]], dict[str, Any]] = lambda keys, weights: {}

    # The settings that apply.
    uses_rank: bool = False  # `--rank` sizes some of its weights
    large_defaults: dict[str, Any] = field(default_factory=dict)  # its own, in place of `settings.LARGE_DEFAULTS`
    optional_convolutions: bool = False  # `--convolutions` is allowed
    weights_fix_block_size: bool = False  # so `--init` from this kind cannot change `--block-size`
    sample_from_anchor: bool | None = None  # the default of that setting, or None if no engine serves the kind so
    independent_slots: bool = True  # no slot depends on the token drafted before it
    drafts_lattice: bool = False  # its `Drafting` has a `lattice`
    # Ends the sentence "KIND ...", such as "needs an even width", or gives None for a shape that it can have.
    why_shape_is_invalid: Callable[[DrafterConfig], str | None] = lambda config: None

    # Training.
    reads_whole_blocks: bool = False  # its loss needs `LossInputs.whole_blocks`, which takes memory to keep
    # Its own submodules that are called on whole blocks. They are compiled, and Muon trains their matrices.
    networks: tuple[str, ...] = ()
    extra_flops: Callable[[DrafterConfig, RowSizes], int] = lambda config, sizes: 0  # a row's, beyond DFlash's

    @property
    def drafts_trees(self) -> bool:
        """Whether one pass gives the probability of every prefix, as `eval --tree-budget` needs."""
        return self.independent_slots or self.drafts_lattice


@dataclass(frozen=True)
class BlockOutputs:
    """What the drafter's forward pass made of some blocks, with the inputs of that pass."""

    hidden: Tensor  # [blocks, 1 + drafted, width], in line with `blocks.tokens`
    blocks: Blocks
    states: Tensor  # [tokens, layers, width]
    embedding: Embedding

    @property
    def previous(self) -> Tensor:
        """`[blocks, 1 + drafted]`: the answer's token before each slot's own. The anchor's column has no meaning."""
        return self.blocks.tokens.roll(1, 1)


@dataclass(frozen=True)
class LossInputs:
    """What `Drafter.losses` is given for one row."""

    slots: Slots  # the labelled ones, block after block, with the drafter's outputs at them
    places: Tensor  # [slots]: where each of them is in the flattened `[blocks, 1 + drafted]`
    previous: Tensor  # [slots]: the answer's token before each slot's label
    head: Head  # from `own_head`, perhaps narrowed to a sample of the vocabulary
    head_loss: HeadLoss  # computes the run's own loss through a head
    weigh: Weigh
    settings: ResolvedSettings  # for any that belong to the kind's own loss
    whole_blocks: BlockOutputs | None = None  # only if the kind asks; a compiled run pads it with unlabelled blocks


@dataclass(frozen=True)
class Lattice:
    """A few candidates for each drafted slot, and how likely each is after each candidate of the slot before."""

    tokens: Tensor  # [blocks, drafted, k]
    # [blocks, drafted, k before, k]: log probabilities. The first slot follows the anchor, so its k rows are the same.
    steps: Tensor

    def greedy_path(self) -> Tensor:
        """`[blocks, drafted]`: the tokens that are drafted, each the likeliest after the one before."""
        blocks = torch.arange(len(self.tokens), device=self.tokens.device)
        place = torch.zeros_like(blocks)
        path = []
        for tokens, steps in zip(self.tokens.unbind(1), self.steps.unbind(1), strict=True):
            place = steps[blocks, place].argmax(1)
            path.append(tokens[blocks, place])
        return torch.stack(path, 1)


@dataclass(frozen=True)
class Drafting:
    """How some blocks' tokens are drafted in replay.

    A draft counts only up to its first mistake. So a slot may take the answer's tokens before it for the drafted ones,
    but it must not look at its own label or at later ones.
    """

    head_input: Tensor  # [blocks, 1 + drafted, the head's width], from which the head computes each slot's logits
    # Takes one slot's logits `[n, vocabulary]` in n of the blocks, the numbers of those blocks and that of the slot.
    # Returns the n drafted tokens.
    choose: Callable[[Tensor, Tensor, int], Tensor] = lambda logits, blocks, slot: logits.argmax(1)
    candidates: int = 1  # `choose` stays among this many of the highest logits, which lets replay skip sure misses
    lattice: Lattice | None = None  # if there is one, chains and trees come from it, and `choose` is not called
