"""`DrafterConfig` is one drafter's shape, as run.json records it. `Kind` describes an architecture, such as DSpark."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from dflash_train.data.blocks import AttentionPattern
from dflash_train.settings import DrafterKind, Yarn


class DrafterConfig(BaseModel):
    """All that is needed to build a drafter's modules. A field takes its value from the setting of the same name."""

    model_config = ConfigDict(allow_inf_nan=False)

    drafter: DrafterKind = "dflash"
    width: PositiveInt  # the hidden size
    layers: list[NonNegativeInt]  # the target's anchor layers
    block_size: PositiveInt
    sample_from_anchor: bool = False  # slot k drafts token k + 1 after the anchor, and not token k
    mask_token_id: NonNegativeInt
    windows: list[PositiveInt | None]  # one for each of the drafter's layers; None is full attention
    is_causal: bool | None = None  # within a block; None makes the sliding layers causal and the full ones not
    num_heads: PositiveInt
    num_kv_heads: PositiveInt
    head_dim: PositiveInt
    attention_bias: bool = Field(default=False, exclude_if=lambda has: not has)  # in all four projections
    intermediate_size: PositiveInt
    rope_theta: PositiveFloat
    rope_scaling: Yarn | None = Field(default=None, exclude_if=lambda scaling: scaling is None)
    norm_eps: PositiveFloat = 1e-6
    control: bool = False  # it is trained, and so must be evaluated, on states that carry no information

    # DSpark's and DFlash2's token tables are [vocab_size, rank]. LiLiCorr's reranker has hidden size `rank`.
    vocab_size: NonNegativeInt = 0
    rank: NonNegativeInt = 0

    # DFlash2's convolutions and selector.
    convolutions: bool = Field(default=False, exclude_if=lambda has: not has)  # in a kind where they are optional
    conv_kernel_size: PositiveInt = 2
    conv_group_size: PositiveInt = 16
    selector_top_k: PositiveInt = 16

    # Any other kind's own sizes, as its `from_keys` read them. The kind has a default for each that is absent.
    extras: dict[str, Any] = Field(default={}, exclude_if=lambda extras: not extras)

    @property
    def drafted(self) -> int:
        """The number of tokens that a block drafts."""
        return self.block_size if self.sample_from_anchor else self.block_size - 1

    @property
    def has_convolutions(self) -> bool:
        return self.convolutions or self.drafter == "dflash2"

    @property
    def attention_patterns(self) -> list[AttentionPattern]:
        """What each of the drafter's layers attends to."""
        if self.is_causal is None:
            return [AttentionPattern(window, causal=window is not None) for window in self.windows]
        return [AttentionPattern(window, causal=self.is_causal) for window in self.windows]


@dataclass(frozen=True)
class Kind:
    """What the rest of the package needs to know about a kind of drafter, without building one."""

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
    large_defaults: dict[str, Any] = field(default_factory=dict)  # its own, in place of the usual large defaults
    optional_convolutions: bool = False  # `--convolutions` is allowed
    weights_fix_block_size: bool = False  # so `--init` from this kind cannot change `--block-size`
    sample_from_anchor: bool | None = None  # the default of that setting, or None if no engine serves the kind so
    is_causal: bool | None = None  # `DrafterConfig.is_causal`, unless the drafter starts from another's weights
    # Whether one pass gives the probability of every prefix, as `eval --tree-budget` needs. It does not if a slot
    # depends on the token drafted before it, unless the kind drafts a lattice.
    drafts_trees: bool = True
    drafts_lattice: bool = False  # its `Drafting` has a `lattice`

    # Training.
    reads_block_outputs: bool = False  # its loss needs `LossInputs.block_outputs`, which takes memory to keep
    # Its own submodules that are called on complete blocks. They are compiled, and Muon trains their matrices.
    networks: tuple[str, ...] = ()
