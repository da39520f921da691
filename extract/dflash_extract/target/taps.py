"""Finding the modules of a transformers model whose outputs are the anchor layers' states."""

from typing import Any

from torch import Tensor, nn

from dflash_extract.target.families import Tap
from dflash_extract.target.pretrained import PretrainedTarget


def find_decoder_layers(model: Any, pretrained: PretrainedTarget) -> nn.ModuleList:
    """Find the list of layers by its length, since families name it differently."""
    # The decoder comes first, because a vision tower may have as many layers.
    for module in (*model.get_decoder().modules(), *model.modules()):
        if isinstance(module, nn.ModuleList) and len(module) == pretrained.num_layers:
            return module
    raise pretrained.unfit_error(f"its {pretrained.num_layers} layers are not in one list")


def tapped_module(decoder_layers: nn.ModuleList, layer: int, tap: Tap) -> nn.Module:
    """The module to watch for this anchor layer, which is never the last layer."""
    if tap is Tap.NEXT_ATTENTION_INPUT:
        return decoder_layers[layer + 1].get_submodule("attn_hyper_connection")
    return decoder_layers[layer]


def tapped_states(output: Any, tap: Tap) -> Tensor:
    """Turn what that module returned into states `[rows, length, width]`."""
    states = output if isinstance(output, Tensor) else output[0]
    if tap is Tap.MEAN_OF_STREAMS:
        return states.mean(dim=2)  # from [rows, length, streams, width]
    return states
