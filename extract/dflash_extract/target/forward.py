"""The loaded target: anchor-layer states and the teacher for a batch of documents.

Hooks take just the wanted layers and the head's input, so neither all layers' states nor a batch's
full logits are ever held. A batch is one packed row where `packing` can keep its documents apart, and
else a right-padded row for each document.
"""

import gc
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from dflash_extract.target import fp8, packing
from dflash_extract.target.compiling import compile_layers
from dflash_extract.target.delta_net import delta_kernel
from dflash_extract.target.pretrained import PretrainedTarget
from dflash_shared.devices import pick_device
from dflash_shared.errors import DFlashError
from dflash_shared.store.layout import TargetInfo
from dflash_shared.target_head import Embedding, Head

_PROBE = [torch.tensor([5, 6, 7, 8]), torch.tensor([5, 9, 10, 11])]  # two documents that begin alike
# Shares of a state's length. Other kernels' rounding reaches 0.1 through 64 layers of bfloat16, and a leak about 1.
_SAME_KERNELS_SLACK, _OTHER_KERNELS_SLACK = 0.05, 0.4


@dataclass(frozen=True)
class States:
    """The outputs for one or more documents, end to end, in the target's dtype and on its device."""

    hidden: Tensor  # [tokens, layers, width]
    final: Tensor  # [tokens, width], the head's input

    def is_finite(self) -> Tensor:
        """For each token. A sum is finite only if all its terms are, and takes one pass."""
        final_sums = self.final.sum(1, dtype=torch.float32).to(self.hidden.device)
        return (self.hidden.sum((1, 2), dtype=torch.float32) + final_sums).isfinite()


@dataclass(frozen=True)
class Tuning:
    """Faster ways to the states. Each is taken only where the target and the device allow it."""

    pack: bool = True
    compile: bool | None = None  # None: on one GPU
    fp8: bool = True  # run FP8 weights as they are, which also rounds the activations


class Target:
    def __init__(
        self, pretrained: PretrainedTarget, layers: list[int], device_names: Sequence[str], tuning: Tuning
    ) -> None:
        devices = [pick_device(name) for name in device_names]
        if devices[0].type == "cuda":
            torch.cuda.set_device(devices[0])  # Triton kernels run on the current device
        self._pretrained = pretrained
        self.device = devices[0]
        self.rope_switch = pretrained.rope_switch
        self.is_packed = self.is_compiled = False
        self.kernels: dict[str, str] = {}  # what computes the states, for the manifest
        self.remarks: list[str] = []  # for the user, from whichever worker reports
        self._model = self._load(devices, tuning)
        blocks = self._decoder_layers()
        self._tapped = [blocks[layer] for layer in layers]
        self._head_module = self._model.get_output_embeddings()
        self.embedding = self._measure_embedding()
        self.head = self._measure_head()
        plain = self.forward(_PROBE).final.float()
        one, other = plain[0], plain[len(_PROBE[0])]
        if (one - other).norm() > _SAME_KERNELS_SLACK * one.norm():
            raise self._unfit("its states depend on later tokens")
        self._tune(tuning, on_one_gpu=len(devices) == 1 and self.device.type == "cuda")
        if self.is_packed:
            self._require_same_as(plain)

    def run(self, document: Tensor, name: str) -> States:
        """document: [tokens]. name: what to call it in an error."""
        states = self.forward([document])
        require_finite(states.is_finite(), name)
        return states

    @torch.inference_mode()
    def forward(self, documents: Sequence[Tensor], multiple: int = 1) -> States:
        """documents: each `[tokens]`. A packed row is padded to a multiple of `multiple`."""
        if self.is_packed:
            hidden, final = self._tap(packing.pack(documents, multiple).model_inputs(self.device))
            count = sum(map(len, documents))
            return States(hidden[0, :count], final[0, :count])
        # No mask: padding comes after every real token, and without one attention takes its fastest kernel.
        tokens = pad_sequence(list(documents), batch_first=True).long()
        hidden, final = self._tap({"input_ids": tokens.to(self.device, non_blocking=True)})
        return States(_without_padding(hidden, documents), _without_padding(final, documents))

    def _tap(self, model_inputs: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """The anchor layers' outputs `[rows, length, layers, width]`, and the head's input `[rows, length, width]`."""
        seen: dict[int | str, Tensor] = {}

        def keep_output(slot: int, module: nn.Module, inputs: Any, output: Any) -> None:
            # A copy, since the next layer may add to its input in place.
            seen[slot] = (output if isinstance(output, Tensor) else output[0]).to(self.device, copy=True)

        def keep_head_input(module: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
            seen["final"] = inputs[0].to(self._head_module.weight.device)
            return inputs[0][:1, :1]  # the model's own logits are not used

        with ExitStack() as hooks:
            for slot, layer in enumerate(self._tapped):
                hooks.enter_context(layer.register_forward_hook(partial(keep_output, slot)))
            hooks.enter_context(self._head_module.register_forward_pre_hook(keep_head_input))
            self._model(**model_inputs, use_cache=False)
        shape = (*model_inputs["input_ids"].shape, self.embedding.weight.shape[1])
        if len(seen) <= len(self._tapped) or any(each.shape != shape for each in seen.values()):
            raise self._unfit("its layers do not give one state of the embedding's width for each token")
        return torch.stack([seen[slot] for slot in range(len(self._tapped))], dim=2), seen["final"]

    def _load(self, devices: list[torch.device], tuning: Tuning) -> Any:
        method = self._pretrained.quant_method
        cause = "the store was begun so" if method == "fp8" else "running them packed needs kernels from the Hub"
        if method == "fp8" and tuning.fp8:
            try:
                model = self._pretrained.load_fp8_model(devices)
            except fp8.Unsupported as unsupported:
                cause = str(unsupported)
            else:
                self.kernels[method] = fp8.AS_PUBLISHED
                self.remarks.append("the target runs in FP8, activations included; --dtype bfloat16 would not")
                return model
            gc.collect()  # there may be no room for a second copy beside the first
        if method:
            self.kernels[method] = "dequantised"
            self.remarks.append(f"the target's {method} weights are dequantised, because {cause}")
        return self._pretrained.load_model(devices)

    def _tune(self, tuning: Tuning, *, on_one_gpu: bool) -> None:
        delta = delta_kernel(self._model, self.device)
        wants_compiling = on_one_gpu if tuning.compile is None else tuning.compile
        self.is_packed = tuning.pack and not self.rope_switch and packing.can_pack(self._model)
        self.is_compiled = self.is_packed and wants_compiling
        if self.is_packed:
            packing.take_packed_rows(self._model, use_fla=delta is not None and delta.is_fla)
        if self.is_compiled:
            compile_layers(self._decoder_layers())
        elif wants_compiling:
            self.remarks.append("the target runs in padded rows and is not compiled, since only packed rows are")
        self.kernels["rows"] = "packed" if self.is_packed else "padded"
        self.kernels["layers"] = "compiled" if self.is_compiled else "eager"
        if delta:
            self.kernels["gated_delta_rule"] = delta.name
        if delta and delta.warning:
            self.remarks.append(delta.warning)

    def _require_same_as(self, plain: Tensor) -> None:
        """A release of transformers, or a kernel, that mixes documents would otherwise spoil a store unseen."""
        first, second = _PROBE
        multiple = 4096 if self.device.type == "cuda" else 1  # the compiler tunes for the first length that it sees
        packed = self.forward([first, second], multiple).final[len(first) :].float()
        after_another = self.forward([first - 4, second], multiple).final[len(first) :].float()
        leaks = (packed - after_another).norm() > _SAME_KERNELS_SLACK * packed.norm()
        differs = (packed - plain[len(first) :]).norm() > _OTHER_KERNELS_SLACK * packed.norm()
        if leaks or differs:
            raise DFlashError(
                f"{self._pretrained.name} gives other states in a packed row than alone; repeat with --no-pack"
            )

    def info(self) -> TargetInfo:
        pretrained, config = self._pretrained, self._pretrained.text_config
        dense = not any(getattr(config, key, None) for key in ("num_experts", "num_local_experts", "n_routed_experts"))
        intermediate = getattr(config, "intermediate_size", None)
        return TargetInfo(
            model=pretrained.name,
            revision=pretrained.revision,
            fingerprint=pretrained.fingerprint,
            model_type=pretrained.config.model_type,
            dtype=str(self._model.dtype).removeprefix("torch."),
            num_layers=pretrained.num_layers,
            width=self.embedding.weight.shape[1],
            vocab_size=pretrained.vocab_size,
            intermediate_size=intermediate if dense and isinstance(intermediate, int) else None,
            max_positions=pretrained.max_positions,
            rope_theta=(pretrained.rope.get("full_attention") or pretrained.rope).get("rope_theta"),
            bos_token_id=getattr(config, "bos_token_id", None),
            stop_token_ids=pretrained.stop_ids,
            spare_token_ids=pretrained.spare_token_ids(),
            embedding_scale=self.embedding.scale,
            logit_scale=self.head.scale,
            logit_cap=self.head.cap,
            tied_head=torch.equal(self.head.weight.cpu(), self.embedding.weight.cpu()),
            head_bias=self.head.bias is not None,
        )

    def _decoder_layers(self) -> nn.ModuleList:
        for module in (*self._model.get_decoder().modules(), *self._model.modules()):
            if isinstance(module, nn.ModuleList) and len(module) == self._pretrained.num_layers:
                return module
        raise self._unfit(f"its {self._pretrained.num_layers} layers are not in one list")

    def _measure_embedding(self) -> Embedding:
        module = self._model.get_input_embeddings()
        weight = module.weight.detach()
        tokens = torch.arange(min(len(weight), 256), device=weight.device)
        scale = (module(tokens).float().norm() / weight[tokens].float().norm()).item()
        return Embedding(weight, 1.0 if abs(scale - 1) < 1e-6 else float(f"{scale:.7g}"))

    @torch.inference_mode()
    def _measure_head(self) -> Head:
        """Find the scale and cap by passing known logits through: each family names them differently."""
        module = self._head_module
        if not isinstance(module, nn.Linear) or not module.weight.is_floating_point():
            raise self._unfit("its head is not a plain linear layer")
        sent = torch.tensor([2.0**-12, 8.0, 2.0**20, 2.0**21], device=module.weight.device)
        with module.register_forward_hook(lambda _, inputs, output: sent[None, :, None].expand_as(output).clone()):
            tokens = torch.zeros(1, len(sent), dtype=torch.long, device=self.device)
            small, middle, large, larger = self._model(input_ids=tokens, use_cache=False).logits[0, :, 0].tolist()
        scale, cap = float(f"{small * 2**12:.7g}"), large if large == larger else None
        expected = Head(torch.ones(1, 1), None, scale, cap)(torch.tensor([[8.0]])).item()
        if abs(expected - middle) > 1e-2 * abs(middle):
            raise self._unfit("its logits are not a scaled or capped output of its head")
        return Head(module.weight.detach(), module.bias, scale, cap)

    def _unfit(self, why: str) -> DFlashError:
        return DFlashError(f"{self._pretrained.name} cannot have a DFlash drafter, because {why}; give another --model")


def require_finite(is_finite: Tensor, name: str) -> None:
    if not is_finite.all():
        raise DFlashError(
            f"the target's states for {name} are not finite; extract a new store with --dtype bfloat16 or float32"
        )


def _without_padding(rows: Tensor, documents: Sequence[Tensor]) -> Tensor:
    return torch.cat([row[: len(document)] for row, document in zip(rows, documents, strict=True)])
