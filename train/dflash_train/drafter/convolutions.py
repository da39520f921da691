"""DFlash2's layer, which has a short causal convolution along the block before and after its attention and its MLP."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dflash_train.drafter.config import DrafterConfig
from dflash_train.drafter.interface import RowSizes
from dflash_train.drafter.layers import DISTINCT_INPUTS, Layer, Rotation

_BEFORE = 0
_AFTER = 1


class Convolutions(nn.Module):
    """The two convolutions around one sublayer.

    Each has a kernel for every channel. The sublayer's input adds to that kernel at every slot, by one amount for each
    group of channels.
    """

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        taps = config.conv_kernel_size
        groups = config.width // config.conv_group_size
        self.base_kernel = nn.Parameter(torch.empty(2, taps, config.width))
        self.kernel_projection = nn.Linear(config.width, 2 * taps * groups, bias=False)

    @torch.no_grad()
    def set_to_identity(self) -> None:
        self.kernel_projection.weight.zero_()
        self.base_kernel.zero_()
        self.base_kernel[:, 0] = 1  # tap 0 is the slot itself

    def forward(self, side: int, x: Tensor, sublayer_input: Tensor) -> Tensor:
        """Apply the convolution of that side to `x`. Both tensors are `[blocks, slots, width]`."""
        base = self.base_kernel[side].float()  # [taps, width]
        taps = len(base)
        projection = self.kernel_projection.weight.chunk(2)[side]
        change = F.linear(sublayer_input, projection).unflatten(2, (taps, -1, 1))  # [blocks, slots, taps, groups, 1]
        by_group = (change.shape[3], -1)
        slots = x.shape[1]
        result = x.new_zeros(())
        for tap in range(taps):
            # Each slot gets the input from `tap` slots earlier, or zeros where that is before the block.
            earlier = F.pad(x, (0, 0, tap, 0))[:, :slots].unflatten(2, by_group)
            result = result + earlier * (base[tap].view(by_group) + change[:, :, tap])
        return result.flatten(2).to(x.dtype)


class ConvolvedLayer(Layer):
    """A layer with convolutions around both sublayers. The context does not go through them."""

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__(config)
        self.attention_conv = Convolutions(config)
        self.mlp_conv = Convolutions(config)
        self.looks_back = config.conv_kernel_size - 1

    def project_slots(self, x: Tensor, by_slot: Rotation) -> tuple[Tensor, Tensor, Tensor]:
        normed = self.input_layernorm(x)
        convolved = self.attention_conv(_BEFORE, normed, normed)
        return self.self_attn.project_slots(convolved, by_slot)

    def finish(self, x: Tensor, attended: Tensor) -> Tensor:
        # The input is normed again, because in the first layer `project` saw only some of its slots.
        x = x + self.attention_conv(_AFTER, self.self_attn.o_proj(attended), self.input_layernorm(x))
        normed = self.post_attention_layernorm(x)
        from_mlp = self.mlp(self.mlp_conv(_BEFORE, normed, normed))
        return x + self.mlp_conv(_AFTER, from_mlp, normed)


def why_width_is_invalid(config: DrafterConfig) -> str | None:
    if config.width % config.conv_group_size:
        return f"needs a width that is a multiple of {config.conv_group_size}, not {config.width}"
    return None


def convolution_flops(config: DrafterConfig, sizes: RowSizes) -> int:
    """Count what the convolutions add to a row's FLOPs, by the rules of `flops`."""
    kernel_outputs = 4 * config.conv_kernel_size * config.width // config.conv_group_size  # of a layer's four
    kernels = len(config.windows) * sizes.slots * kernel_outputs

    # A slot depends on those before it, so the first layer has more distinct slots to project.
    distinct = min(config.block_size, DISTINCT_INPUTS + config.conv_kernel_size - 1)
    more_slots = sizes.blocks * (distinct - min(config.block_size, DISTINCT_INPUTS))
    projections = more_slots * (config.query_width + 2 * config.kv_width)
    return 6 * config.width * (kernels + projections)
