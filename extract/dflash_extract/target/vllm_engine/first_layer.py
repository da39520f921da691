"""What is taken from the target by transformers, without loading more than its first layer.

That gives the embedding and the head, with their scales, just as the other engine stores them. It also gives states
that owe nothing to vLLM, to check vLLM's against.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from dflash_extract.target.embedding_and_head import measure_embedding, measure_head
from dflash_extract.target.families import Tap
from dflash_extract.target.loading import load_model
from dflash_extract.target.pretrained import PretrainedTarget
from dflash_extract.target.taps import find_decoder_layers, tapped_module, tapped_states
from dflash_shared.target_head import Embedding, Head


@dataclass(frozen=True)
class FirstLayer:
    dtype: torch.dtype
    embedding: Embedding  # on the CPU, since it is only stored
    head: Head
    states: Tensor  # [tokens, width], anchor layer 0 for the probe


@torch.no_grad()
def run_first_layer(pretrained: PretrainedTarget, device: torch.device, probe: Tensor) -> FirstLayer:
    """probe: [tokens]. Of the model, only the embedding and the head outlive this call."""
    skeleton = pretrained.without_weights
    all_layers = find_decoder_layers(skeleton, pretrained)
    path = next(name for name, module in skeleton.named_modules() if module is all_layers)
    depth = 2 if pretrained.tap is Tap.NEXT_ATTENTION_INPUT else 1
    with _layers_cut(path, pretrained.num_layers, depth):
        model = load_model(pretrained, [device], depth)
    config = model.config.get_text_config(decoder=True)
    if isinstance(vars(config).get("layer_types"), list):  # some families insist on one layer for each of these
        config.layer_types = config.layer_types[:depth]

    captured: list[Tensor] = []
    tapped = tapped_module(model.get_submodule(path), 0, pretrained.tap)
    embedding = measure_embedding(model, pretrained)
    head = measure_head(model, device, pretrained)
    with tapped.register_forward_hook(lambda _, __, out: captured.append(tapped_states(out, pretrained.tap).clone())):
        model(input_ids=probe[None].to(device), use_cache=False)
    return FirstLayer(model.dtype, replace(embedding, weight=embedding.weight.cpu()), head, captured[0][0])


@contextmanager
def _layers_cut(path: str, num_layers: int, depth: int) -> Iterator[None]:
    """A model that is built in this block keeps only `depth` layers, and so reads no weights of the others.

    A config with fewer layers would not do, since some families' shapes and scales depend on that number.
    """
    list_name = path.rpartition(".")[2]

    def cut(parent: nn.Module, name: str, module: nn.Module) -> nn.Module:
        if name == list_name and isinstance(module, nn.ModuleList) and len(module) == num_layers:
            return nn.ModuleList(list(module)[:depth])
        return module

    with register_module_module_registration_hook(cut):  # type: ignore[arg-type]  # torch documents the replacing
        yield
