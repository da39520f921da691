"""Running the target through transformers: documents in, hidden states out.

Forward hooks take just the anchor layers' outputs and the LM head's input, so neither all layers' states nor a batch's
full logits are ever held. A batch is one packed sequence where `packing` can keep its documents apart. Otherwise each
document is padded on the right.
"""

from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from dflash_extract.checkpoint import loading
from dflash_extract.checkpoint.families import hook_layer
from dflash_extract.checkpoint.loading import measure_embedding, measure_lm_head
from dflash_extract.checkpoint.pretrained import PretrainedTarget
from dflash_extract.engines.prefix_cache import Chunk, PrefixCache
from dflash_extract.engines.runner import Runner, States, compiled
from dflash_extract.engines.transformers import packing
from dflash_extract.engines.transformers.delta_net import delta_kernel
from dflash_extract.settings import ExtractSettings
from dflash_shared.devices import pick_device
from dflash_shared.errors import DFlashError
from dflash_shared.settings import shown

# Two documents to check the model with. They have the same first token, and no other in common.
_FIRST_PROBE = torch.tensor([5, 6, 7, 8])
_SECOND_PROBE = torch.tensor([5, 9, 10, 11])
# The relative error between states that should be equal. Other kernels' rounding reaches 0.1 through 64 layers of
# bfloat16, and a leak between documents gives about 1.
_FLOAT32_TOLERANCE = 0.002
_SAME_KERNELS_TOLERANCE = 0.05
_OTHER_KERNELS_TOLERANCE = 0.4


class TransformersRunner(Runner):
    """Building one refuses a model whose states a drafter could not use."""

    def __init__(
        self, pretrained: PretrainedTarget, layers: list[int], device_names: Sequence[str], settings: ExtractSettings
    ) -> None:
        super().__init__(device_names[0], "transformers", transformers.__version__, pretrained.quant_method)
        devices = [pick_device(name) for name in device_names]
        self._pretrained = pretrained
        self._anchor_layers = layers
        self._model = loading.load_model(pretrained, devices)
        self._decoder_layers = loading.find_decoder_layers(self._model, pretrained)
        self.dtype = self._model.dtype
        self.embedding = measure_embedding(self._model, pretrained)
        self.lm_head = measure_lm_head(self._model, self.device, pretrained)
        self.rope_switch = pretrained.rope_switch
        if method := pretrained.quant_method:
            self.kernels[method] = "dequantised"
            self.warnings.append(f"the target's {method} weights are dequantised; --engine vllm runs them as published")

        # The model first runs as transformers wrote it. Those states are the reference for the fast paths.
        self._require_one_pass()
        first, second = self.forward([_FIRST_PROBE, _SECOND_PROBE]).final.chunk(2)
        if _differ(first[0], second[0], _FLOAT32_TOLERANCE if self.dtype == torch.float32 else _SAME_KERNELS_TOLERANCE):
            raise pretrained.unsupported("its states depend on later tokens")  # since both begin with the same
        self._enable_fast_paths(settings, on_one_gpu=len(devices) == 1 and self.device.type == "cuda")
        self.has_prefix_cache = self.is_packed
        if self.is_packed:
            self._require_same_states_when_packed(second)

    @torch.inference_mode()
    def forward(
        self, documents: Sequence[Tensor], multiple: int = 1, cache: PrefixCache | None = None, images: Any = None
    ) -> States:
        image_inputs = {name: values.to(self.device, non_blocking=True) for name, values in (images or {}).items()}
        if self.is_packed:
            first_positions = [chunk.position for chunk in cache.chunks] if cache else []
            inputs = packing.pack(documents, multiple, first_positions, self.device)
            with cache.active() if cache else nullcontext():
                hidden, final = self._run_model(inputs | image_inputs)
            count = sum(map(len, documents))
            return States(hidden[0, :count], final[0, :count])
        # Padding comes after every real token, so no mask is needed. Without one, attention takes its fastest kernel.
        tokens = pad_sequence(list(documents), batch_first=True).long()
        hidden, final = self._run_model({"input_ids": tokens.to(self.device, non_blocking=True)} | image_inputs)
        unpadded = [(number, slice(len(document))) for number, document in enumerate(documents)]
        return States(torch.cat([hidden[each] for each in unpadded]), torch.cat([final[each] for each in unpadded]))

    def prepare_images(self, documents: Sequence[Tensor], multiple: int, images: Sequence[Any]) -> dict[str, Tensor]:
        """Return the model's arguments for the images, and the plain ids and any positions that go with them."""
        packed = packing.pack(documents, multiple, [], torch.device("cpu")) if self.is_packed else {}
        tokens = packed["input_ids"] if packed else pad_sequence(list(documents), batch_first=True).long()
        inputs = self._pretrained.processor.model_inputs(self._model, tokens, images)
        if packed and "position_ids" in inputs:  # they ran on through all the documents, and now restart with each
            starts = packed["host_bounds"][packed["document_numbers"][0]]
            inputs["position_ids"] = inputs["position_ids"] - inputs["position_ids"][..., starts]
        return inputs

    def _run_model(self, model_inputs: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Return the anchor layers' outputs `[batch, length, layers, hidden]` and the LM head's input."""
        lm_head = self._model.get_output_embeddings()
        captured: dict[int | str, Tensor] = {}  # each [batch, length, hidden]

        def capture_layer(layer: int, states: Tensor) -> None:
            captured[layer] = states.to(self.device, copy=True)  # the next layer may add to its input in place

        def capture_final(module: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
            captured["final"] = inputs[0].to(lm_head.weight.device)
            return inputs[0][:1, :1]  # the model's own logits are not used, so its LM head gets a single token

        with ExitStack() as hooks:
            for layer in self._anchor_layers:
                capture = partial(capture_layer, layer)
                hooks.enter_context(hook_layer(self._decoder_layers, layer, self._pretrained.family, capture))
            hooks.enter_context(lm_head.register_forward_pre_hook(capture_final))
            self._model(**model_inputs, use_cache=False)

        expected_shape = (*model_inputs["input_ids"].shape, self.embedding.weight.shape[1])
        every_hook_ran = captured.keys() == {*self._anchor_layers, "final"}
        if not every_hook_ran or any(states.shape != expected_shape for states in captured.values()):
            raise self._pretrained.unsupported("its layers do not give each token one state of the embedding's size")
        return torch.stack([captured[layer] for layer in self._anchor_layers], dim=2), captured["final"]

    def _enable_fast_paths(self, settings: ExtractSettings, *, on_one_gpu: bool) -> None:
        """Switch the model to packed sequences and compile it, as far as it allows, and record the outcome."""
        delta = delta_kernel(self._model, self.device)
        # LongRoPE picks one rotation for all of a sequence, so its documents cannot share one.
        pretrained = self._pretrained
        packs_images = not pretrained.has_vision_tower or pretrained.config.model_type in packing.PACKED_WITH_IMAGES
        if settings.pack and not self.rope_switch and packs_images:
            self.is_packed = packing.enable_packing(self._model, use_fla=delta is not None and not delta.warning)

        wants_compiling = on_one_gpu if settings.compile is None else settings.compile
        self.is_compiled = self.is_packed and wants_compiling
        if self.is_compiled:
            for layer in self._decoder_layers:  # layers of one kind share the code, so depth adds no compilation
                layer.forward = compiled(layer.forward, dynamic_dim=1)
        elif wants_compiling:
            self.warnings.append("the target runs in padded batches and is not compiled, since only packed ones are")

        self.kernels["rows"] = "packed" if self.is_packed else "padded"
        self.kernels["layers"] = "compiled" if self.is_compiled else "eager"
        if delta:
            self.kernels["gated_delta_rule"] = delta.name
            if delta.warning:
                self.warnings.append(delta.warning)

    @torch.inference_mode()
    def _require_one_pass(self) -> None:
        """A layer's id names one state only if the layer runs exactly once."""
        called: list[nn.Module] = []
        with ExitStack() as hooks:
            for module in set(self._decoder_layers):
                hooks.enter_context(module.register_forward_pre_hook(lambda module, _: called.append(module)))
            self._model(input_ids=_FIRST_PROBE[None].to(self.device), use_cache=False)
        if len(set(called)) < len(called):
            raise self._pretrained.unsupported("it runs some layers several times, so an id does not name one state")
        skipped = [layer for layer, module in enumerate(self._decoder_layers) if module not in called]
        if set(skipped) & set(self._anchor_layers):
            raise DFlashError(
                f"{self._pretrained.name} does not run layers {shown(skipped)} on text; give --layers without them"
            )

    def _require_same_states_when_packed(self, second_alone: Tensor) -> None:
        """Catch a release of transformers, or a kernel, that would spoil a store unseen."""
        multiple = 4096 if self.device.type == "cuda" else 1  # the compiler tunes for the first length that it sees
        name = self._pretrained.name

        # A document's states must not depend on the document before it.
        _, after_first = self.forward([_FIRST_PROBE, _SECOND_PROBE], multiple).final.chunk(2)
        _, after_other = self.forward([_FIRST_PROBE - 4, _SECOND_PROBE], multiple).final.chunk(2)
        leaks = _differ(after_first, after_other, _SAME_KERNELS_TOLERANCE)
        if leaks or _differ(after_first, second_alone, _OTHER_KERNELS_TOLERANCE):
            raise DFlashError(f"{name} gives other states in a packed sequence than alone; repeat with --no-pack")

        # Nor may they change if it is cut in three, with the last chunk in the next batch.
        document = torch.cat([_FIRST_PROBE, _SECOND_PROBE])
        first = Chunk(start=0, length=4)
        second = Chunk(start=4, length=2, position=4, parent=first)
        third = Chunk(start=6, length=2, position=6, parent=second)
        cache = PrefixCache([first, second], retained=[second])
        self.forward([document[:4], document[4:6]], multiple, cache)
        chunked = self.forward([document[6:]], multiple, PrefixCache([third], previous=cache)).final
        uncut = self.forward([document], multiple).final[6:]
        if _differ(uncut, chunked, _FLOAT32_TOLERANCE if self.dtype == torch.float32 else _OTHER_KERNELS_TOLERANCE):
            raise DFlashError(f"{name} gives other states with a prefix cache than without; repeat with --no-pack")


def _differ(states: Tensor, others: Tensor, tolerance: float) -> bool:
    return bool((states.float() - others.float()).norm() > tolerance * states.float().norm())
