"""`torch.compile`, FSDP2 and float8, applied to the drafter from outside so that the model's code knows none of them.

With several ranks, FSDP2 shards the float32 master weights and the optimiser's state. A step all-gathers the weights
and reduce-scatters the gradients in the compute dtype, so on a GPU half the bytes travel.

`--precision float8` runs `fc` and each layer's seven projections as FP8 matmuls, through torchao, with tensorwise
dynamic scaling: e4m3 for weights and activations, and e5m2 for gradients. All else is as in bfloat16, so checkpoints
do not change. A CPU emulates the rounding, which is slower than bfloat16 but shows the cost in quality.
"""

from importlib.util import find_spec

import torch
from torch import nn

from dflash_shared.errors import DFlashError
from dflash_train.drafter.model import Drafter
from dflash_train.runtime.ranks import Ranks

_ALIGNMENT = 16  # FP8 kernels take only sizes that are multiples of this
_FIRST_FP8_CAPABILITY = (8, 9)  # Ada


def compile_parts(drafter: Drafter) -> None:
    """Compile the forward pass except for attention, which compiles its own kernel.

    The layers share their graphs, so a deeper drafter takes no longer to compile.
    """
    methods: list[tuple[nn.Module, str]] = [(drafter, "context"), (drafter, "output")]
    methods += [(layer, name) for layer in drafter.layers for name in ("project", "finish")]
    methods += [(drafter.get_submodule(network), "forward") for network in drafter.kind.networks]
    for module, name in methods:
        setattr(module, name, torch.compile(getattr(module, name), dynamic=False, fullgraph=True))


def shard(drafter: Drafter, ranks: Ranks, device: torch.device, dtype: torch.dtype, *, save_memory: bool) -> None:
    """Shard the drafter's weights over the ranks, in place. Its backward pass then averages the gradients over them.

    save_memory: free a layer's gathered weights after its forward pass, and gather them again for the backward one.
    """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    for weight in drafter.state_dict().values():  # a PCA on another kind of GPU may have found other axes
        torch.distributed.broadcast(weight, 0)
    mesh = init_device_mesh(device.type, (ranks.world_size,))
    # The states and the rotations stay in float32.
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=dtype, cast_forward_inputs=False)
    for layer in drafter.layers:
        fully_shard(layer, mesh=mesh, mp_policy=policy, reshard_after_forward=save_memory)
    # A successor's tables are used after the forward pass, by its loss, so these weights stay gathered.
    fully_shard(drafter, mesh=mesh, mp_policy=policy, reshard_after_forward=False)


def require_float8(device: torch.device) -> None:
    """Refuse a machine that cannot train in float8. A GPU that a dry run only plans for passes."""
    if find_spec("torchao") is None:
        raise DFlashError("--precision float8 needs torchao; install it with `pip install '.[float8]'`")
    is_present = device.type == "cuda" and torch.cuda.is_available()
    if is_present and torch.cuda.get_device_capability(device) < _FIRST_FP8_CAPABILITY:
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
            # The output gets the input's dtype, and torchao follows only CUDA's autocast.
            module.register_forward_pre_hook(lambda _module, inputs: inputs[0].bfloat16())
