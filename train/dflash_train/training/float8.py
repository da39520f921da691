"""`--precision float8`: FP8 matmuls for `fc` and each layer's seven projections, through torchao.

Before each matmul, both operands are scaled by their largest value and rounded: weights and activations to e4m3, and
gradients to e5m2. All else is as in bfloat16, and master weights stay in float32, so checkpoints do not change. A CPU
rounds in the same way and multiplies in higher precision, which is slower than bfloat16 but shows the cost in quality.
"""

from importlib.util import find_spec

import torch
from torch import Tensor, nn

from dflash_shared.errors import DFlashError
from dflash_train.drafter.model import Drafter

_ALIGNMENT = 16  # FP8 kernels take only sizes that are multiples of this
_FIRST_CAPABILITY = (8, 9)  # Ada


def require_float8(device: torch.device) -> None:
    """Refuse a machine that cannot train in float8. A GPU that a dry run only plans for passes."""
    if find_spec("torchao") is None:
        raise DFlashError("--precision float8 needs torchao; install it with `pip install '.[float8]'`")
    is_present = device.type == "cuda" and torch.cuda.is_available()
    if is_present and torch.cuda.get_device_capability(device) < _FIRST_CAPABILITY:
        raise DFlashError(f"{torch.cuda.get_device_name(device)} has no FP8 matmuls; use --precision bfloat16")
    if device.type not in ("cuda", "cpu"):
        raise DFlashError(f"{device.type} has no FP8 matmuls; use --precision bfloat16")


def convert_to_float8(drafter: Drafter, *, emulate: bool) -> None:
    """Swap the linear layers in place. Their weights and names stay. Call this before compiling and sharding."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    def is_converted(module: nn.Module, name: str) -> bool:
        is_in_backbone = name == "fc" or (name.startswith("layers.") and name.endswith("_proj"))
        return is_in_backbone and all(size % _ALIGNMENT == 0 for size in module.get_parameter("weight").shape)

    # A weight's gradient sums over the tokens, whose number need not be aligned.
    config = Float8LinearConfig(emulate=emulate, pad_inner_dim=True)
    convert_to_float8_training(drafter, module_filter_fn=is_converted, config=config)
    for name, module in drafter.named_modules():
        if is_converted(module, name):
            module.register_forward_pre_hook(_input_in_bfloat16)


def _input_in_bfloat16(module: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    """The output gets the input's dtype, and torchao follows only CUDA's autocast."""
    return inputs[0].bfloat16()
