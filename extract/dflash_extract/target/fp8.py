"""Running an FP8 checkpoint as it is, on torch's own block-scaled product. transformers' would come from the Hub.

Weights have a scale for each block of 128 by 128. Inputs are rounded on the way in, with a scale for each run of 128
values, as serving engines round them.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dflash_shared.errors import reason

AS_PUBLISHED = "as published"  # in the manifest; the other value is `dequantised`
BLOCK = 128
_FP8 = torch.float8_e4m3fn
_DEVICES = ("cuda",)
_ROW_MULTIPLE = 16  # the product's input rows are padded to this
_TRIAL_SLACK = 0.05  # the error that rounding the inputs explains, as a share of the outputs' length


class Unsupported(Exception):
    """The checkpoint must be dequantised. The message says why, and follows the word "because"."""


def runs_as_published(kernels: dict[str, str]) -> bool:
    """Whether the `kernels` of a target or a manifest say that it runs in FP8, activations included."""
    return kernels.get("fp8") == AS_PUBLISHED


class BlockScaledLinear(nn.Module):
    """A linear layer that multiplies in FP8."""

    def __init__(self, weight: Tensor, scales: Tensor, bias: Tensor | None) -> None:
        """weight: [outputs, inputs]. scales: [outputs / 128, inputs / 128]."""
        super().__init__()
        self.weight = weight
        self.scales = F.pad(scales.float(), (0, -scales.shape[1] % 4))  # as cuBLAS aligns them
        self.bias = bias

    def forward(self, inputs: Tensor) -> Tensor:
        runs = inputs.reshape(-1, inputs.shape[-1] // BLOCK, BLOCK).float()  # [rows, runs, 128]
        # Each run's largest value becomes FP8's largest.
        scales = runs.abs().amax(2, keepdim=True).clamp(min=1e-10) / torch.finfo(_FP8).max
        rounded = (runs / scales).to(_FP8).flatten(1)
        outputs = block_scaled_product(rounded, scales[..., 0], self.weight, self.scales).to(inputs.dtype)
        outputs = outputs.unflatten(0, inputs.shape[:-1])
        return outputs if self.bias is None else outputs + self.bias


# As a custom operator it is opaque to `torch.compile`, which keeps the memory layouts that the product insists on.
@torch.library.custom_op("dflash::block_scaled_product", mutates_args=())
def block_scaled_product(inputs: Tensor, input_scales: Tensor, weight: Tensor, weight_scales: Tensor) -> Tensor:
    """inputs: [rows, width], in FP8. input_scales: [rows, width / 128]. Returns `[rows, outputs]` in bfloat16."""
    rows = len(inputs)
    padding = -rows % _ROW_MULTIPLE
    if padding:
        inputs = F.pad(inputs.view(torch.uint8), (0, 0, 0, padding)).view(_FP8)
        input_scales = F.pad(input_scales, (0, 0, 0, padding), value=1.0)
    column_major_scales = input_scales.T.contiguous().T
    by_run = F.ScalingType.BlockWise1x128
    by_block = F.ScalingType.BlockWise128x128
    outputs = F.scaled_mm(inputs, weight.T, column_major_scales, by_run, weight_scales.T, by_block)
    return outputs[:rows]


@block_scaled_product.register_fake
def _empty_output(inputs: Tensor, input_scales: Tensor, weight: Tensor, weight_scales: Tensor) -> Tensor:
    return inputs.new_empty(inputs.shape[0], weight.shape[0], dtype=torch.bfloat16)


def require_support(quantisation: dict[str, Any], device: torch.device) -> None:
    """Raise `Unsupported` for a layout or a device that the product cannot serve, before the weights load."""
    is_dynamic = quantisation.get("activation_scheme", "dynamic") == "dynamic"
    block_size = list(quantisation.get("weight_block_size") or ())
    if not is_dynamic or block_size != [BLOCK, BLOCK]:
        raise Unsupported(f"it does not have blocks of {BLOCK} by {BLOCK} with dynamic activation scales")
    if device.type not in _DEVICES:
        raise Unsupported(f"{device.type} has no FP8 product")
    _try_product(device)


def _try_product(device: torch.device) -> None:
    """Run one small product, since the GPUs and CUDA releases that have it change with torch."""
    # Every block and every row has its own size, so that a scale in the wrong place shows.
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(2 * BLOCK, 3 * BLOCK, generator=generator).to(_FP8)
    scales = torch.arange(1.0, 7.0).view(2, 3)
    inputs = torch.randn(20, 3 * BLOCK, generator=generator) * torch.arange(1, 21)[:, None]
    expected = inputs @ _dequantised(weight, scales).T
    try:
        layer = BlockScaledLinear(weight.to(device), scales.to(device), None)
        outputs = layer(inputs.to(device)).cpu()
    except (RuntimeError, ValueError) as error:
        raise Unsupported(f"torch has no block-scaled FP8 product for this GPU ({reason(error)})") from None
    is_close = (outputs - expected).norm() < _TRIAL_SLACK * expected.norm()  # false for NaN too
    if not is_close:
        raise Unsupported("torch's block-scaled FP8 product gives wrong results on this GPU")


def replace_linears(model: Any) -> None:
    """Swap each FP8 layer that transformers has loaded for one that needs no kernel from the Hub."""
    for name, module in list(model.named_modules()):
        is_quantised = any(weight.element_size() == 1 for weight in module.parameters(recurse=False))
        if not is_quantised:
            continue
        if type(module).__name__ != "FP8Linear" or module.weight.dtype != _FP8:
            raise Unsupported(f"{name} is not a plain FP8 linear layer")
        model.set_submodule(name, _replacement(module, model.dtype))


def _replacement(layer: Any, dtype: torch.dtype) -> nn.Module:
    weight = layer.weight.data
    scales = layer.weight_scale_inv.data
    if all(size % BLOCK == 0 for size in weight.shape):
        return BlockScaledLinear(weight, scales, layer.bias)
    # The product takes only whole blocks, so a layer of another size is dequantised.
    plain = nn.Linear(layer.in_features, layer.out_features, device="meta")
    plain.weight = nn.Parameter(_dequantised(weight, scales).to(dtype), requires_grad=False)
    plain.bias = layer.bias
    return plain


def _dequantised(weight: Tensor, scales: Tensor) -> Tensor:
    scale_of_value = scales.float().repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)
    return weight.float() * scale_of_value[: weight.shape[0], : weight.shape[1]]
