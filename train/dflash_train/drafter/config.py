"""A drafter's shape, as a run records it."""

from pydantic import BaseModel, NonNegativeInt, PositiveFloat, PositiveInt

from dflash_train.data.blocks import AttentionPattern
from dflash_train.settings import DrafterKind


class DrafterConfig(BaseModel):
    drafter: DrafterKind = "dflash"
    width: PositiveInt
    layers: list[NonNegativeInt]  # the target's anchor layers
    block_size: PositiveInt
    sample_from_anchor: bool = False  # slot k drafts token k + 1 after the anchor, and not token k
    mask_token_id: NonNegativeInt
    windows: list[PositiveInt | None]  # one for each of the drafter's layers; None is full attention
    is_causal: bool | None = None  # within a block; by default the sliding layers are
    num_heads: PositiveInt
    num_kv_heads: PositiveInt
    head_dim: PositiveInt
    intermediate_size: PositiveInt
    rope_theta: PositiveFloat
    norm_eps: PositiveFloat = 1e-6
    control: bool = False  # trained, and so to be judged, on states that carry no information
    vocab_size: NonNegativeInt = 0  # these two size DSpark's and DFlash2's tables
    rank: NonNegativeInt = 0
    conv_kernel_size: PositiveInt = 2  # these three are DFlash2's
    conv_group_size: PositiveInt = 16
    selector_top_k: PositiveInt = 16

    @property
    def drafted(self) -> int:
        """Tokens that a block drafts."""
        return self.block_size - 1 + self.sample_from_anchor

    @property
    def attention_patterns(self) -> list[AttentionPattern]:
        return [
            AttentionPattern(each, each is not None if self.is_causal is None else self.is_causal)
            for each in self.windows
        ]
