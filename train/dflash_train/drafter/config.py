"""A drafter's shape, as a run records it in run.json."""

from typing import Any

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializerFunctionWrapHandler,
    model_serializer,
)

from dflash_train.data.blocks import AttentionPattern
from dflash_train.settings import DrafterKind, Yarn


class DrafterConfig(BaseModel):
    """All that is needed to build a drafter's modules. A field takes its value from the setting of the same name."""

    model_config = ConfigDict(allow_inf_nan=False)

    drafter: DrafterKind = "dflash"
    width: PositiveInt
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

    # DSpark's and DFlash2's token tables are [vocab_size, rank]. LiLiCorr's reranker is `rank` wide.
    vocab_size: NonNegativeInt = 0
    rank: NonNegativeInt = 0

    # DFlash2's convolutions and selector.
    convolutions: bool = Field(default=False, exclude_if=lambda has: not has)  # in a kind where they are optional
    conv_kernel_size: PositiveInt = 2
    conv_group_size: PositiveInt = 16
    selector_top_k: PositiveInt = 16

    # Any other kind's own sizes, as its `from_keys` read them. The kind has a default for each that is absent.
    extras: dict[str, Any] = {}

    @model_serializer(mode="wrap")
    def _without_empty_extras(self, serialise: SerializerFunctionWrapHandler) -> dict[str, Any]:
        fields = serialise(self)
        if not self.extras:
            fields.pop("extras", None)
        return fields

    @property
    def drafted(self) -> int:
        """The number of tokens that a block drafts."""
        return self.block_size if self.sample_from_anchor else self.block_size - 1

    @property
    def query_width(self) -> int:
        return self.num_heads * self.head_dim

    @property
    def kv_width(self) -> int:
        """The width of a token's keys, which is also that of its values."""
        return self.num_kv_heads * self.head_dim

    @property
    def attention_patterns(self) -> list[AttentionPattern]:
        """What each of the drafter's layers attends to."""
        if self.is_causal is None:
            return [AttentionPattern(window, causal=window is not None) for window in self.windows]
        return [AttentionPattern(window, causal=self.is_causal) for window in self.windows]
