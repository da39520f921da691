"""Running the target through transformers: documents in, states out.

Hooks take just the anchor layers' outputs and the head's input, so neither all layers' states nor a batch's full
logits are ever held. A batch is one packed row where `packing` can keep its documents apart. Otherwise each document
has a row of its own, padded on the right.
"""

from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from dflash_extract.target import loading, packing
from dflash_extract.target.compiling import compile_layers
from dflash_extract.target.delta_net import delta_kernel
from dflash_extract.target.embedding_and_head import measure_embedding, measure_head
from dflash_extract.target.lineage import Lineage, Piece
from dflash_extract.target.pretrained import PretrainedTarget
from dflash_extract.target.runner import engine_record
from dflash_extract.target.states import States
from dflash_extract.target.taps import find_decoder_layers, tapped_module, tapped_states
from dflash_shared.devices import pick_device
from dflash_shared.errors import DFlashError
from dflash_shared.settings import shown

# Two documents to check the model with. They have the same first token, and no other in common.
_FIRST_PROBE = torch.tensor([5, 6, 7, 8])
_SECOND_PROBE = torch.tensor([5, 9, 10, 11])
# How far states that should be equal may differ, as a share of their length. Other kernels' rounding reaches 0.1
# through 64 layers of bfloat16, and a leak between documents gives about 1.
_FLOAT32_SLACK = 0.002
_SAME_KERNELS_SLACK = 0.05
_OTHER_KERNELS_SLACK = 0.4
_GPU_PROBE_LENGTH = 4096  # the compiler tunes its kernels for the first length that it sees


@dataclass(frozen=True)
class Tuning:
    """Faster ways to compute the states. Each is taken only where the target and the device allow it."""

    pack: bool = True
    compile: bool | None = None  # None compiles a target that lies on one GPU


class Target:
    """A `Runner` in transformers. Building one refuses a model whose states a drafter could not use."""

    most_batch_tokens: int | None = None

    def __init__(
        self, pretrained: PretrainedTarget, layers: list[int], device_names: Sequence[str], tuning: Tuning
    ) -> None:
        devices = [pick_device(name) for name in device_names]
        self.device = devices[0]
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)  # Triton kernels run on the current device

        pretrained.require_served()
        model = loading.load_model(pretrained, devices)
        self._pretrained = pretrained
        self._model = model
        self._decoder_layers = find_decoder_layers(model, pretrained)
        self._tapped_modules = [tapped_module(self._decoder_layers, layer, pretrained.tap) for layer in layers]
        self.dtype: torch.dtype = model.dtype
        self.embedding = measure_embedding(model, pretrained)
        self.head = measure_head(model, self.device, pretrained)
        self.rope_switch = pretrained.rope_switch
        self.kernels = engine_record("transformers", transformers.__version__, pretrained)
        self.remarks: list[str] = []
        if method := pretrained.quant_method:
            self.kernels[method] = "dequantised"
            self.remarks.append(f"the target's {method} weights are dequantised; --engine vllm runs them as published")

        # The model first runs as transformers wrote it. Those states are the reference for the tuned model.
        self.is_packed = False
        self.is_compiled = False
        self._require_one_pass(layers)
        reference = self.forward([_FIRST_PROBE, _SECOND_PROBE]).final.float()
        self._require_causal(reference)
        self._tune(tuning, on_one_gpu=len(devices) == 1 and self.device.type == "cuda")
        self.takes_pieces = self.is_packed
        if self.is_packed:
            self._require_documents_kept_apart(reference)
            self._require_pieces_go_on()

    @torch.inference_mode()
    def forward(self, documents: Sequence[Tensor], multiple: int = 1, lineage: Lineage | None = None) -> States:
        """See `Runner`."""
        if self.is_packed:
            first_positions = [piece.position for piece in lineage.pieces] if lineage else []
            with lineage.running() if lineage else nullcontext():
                row = packing.pack(documents, multiple)
                hidden, final = self._run_model(row.model_inputs(self.device, first_positions))
            count = sum(map(len, documents))
            return States(hidden[0, :count], final[0, :count])
        # Padding comes after every real token, so no mask is needed. Without one, attention takes its fastest kernel.
        tokens = pad_sequence(list(documents), batch_first=True).long()
        hidden, final = self._run_model({"input_ids": tokens.to(self.device, non_blocking=True)})
        return States(_without_padding(hidden, documents), _without_padding(final, documents))

    def _run_model(self, model_inputs: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Return the anchor layers' outputs `[rows, length, layers, width]` and the head's input."""
        head_module = self._model.get_output_embeddings()
        count = len(self._tapped_modules)
        captured: dict[int | str, Tensor] = {}  # each [rows, length, width]

        def capture_output(index: int, module: nn.Module, inputs: Any, output: Any) -> None:
            states = tapped_states(output, self._pretrained.tap)
            captured[index] = states.to(self.device, copy=True)  # the next layer may add to its input in place

        def capture_head_input(module: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
            captured["final"] = inputs[0].to(head_module.weight.device)
            return inputs[0][:1, :1]  # the model's own logits are not used, so its head gets a single token

        with ExitStack() as hooks:
            for index, tapped in enumerate(self._tapped_modules):
                hooks.enter_context(tapped.register_forward_hook(partial(capture_output, index)))
            hooks.enter_context(head_module.register_forward_pre_hook(capture_head_input))
            self._model(**model_inputs, use_cache=False)

        expected_shape = (*model_inputs["input_ids"].shape, self.embedding.weight.shape[1])
        every_hook_ran = len(captured) == count + 1
        if not every_hook_ran or any(states.shape != expected_shape for states in captured.values()):
            raise self._pretrained.unfit_error(
                "its layers do not give one state of the embedding's width for each token"
            )
        return torch.stack([captured[index] for index in range(count)], dim=2), captured["final"]

    def _tune(self, tuning: Tuning, *, on_one_gpu: bool) -> None:
        """Switch the model to packed rows and compile it, as far as it allows, and record the outcome."""
        delta = delta_kernel(self._model, self.device)
        # LongRoPE picks one rotation for a whole row, so its documents cannot share one.
        self.is_packed = tuning.pack and not self.rope_switch and packing.can_pack(self._model)
        if self.is_packed:
            packing.take_packed_rows(self._model, use_fla=delta is not None and delta.is_fla)

        wants_compiling = on_one_gpu if tuning.compile is None else tuning.compile
        self.is_compiled = self.is_packed and wants_compiling
        if self.is_compiled:
            compile_layers(self._decoder_layers)
        elif wants_compiling:
            self.remarks.append("the target runs in padded rows and is not compiled, since only packed rows are")

        self.kernels["rows"] = "packed" if self.is_packed else "padded"
        self.kernels["layers"] = "compiled" if self.is_compiled else "eager"
        if delta:
            self.kernels["gated_delta_rule"] = delta.name
            if delta.warning:
                self.remarks.append(delta.warning)

    @torch.inference_mode()
    def _require_one_pass(self, anchor_layers: list[int]) -> None:
        """A layer's id names one state only if the layer runs exactly once."""
        called: list[nn.Module] = []
        with ExitStack() as hooks:
            for module in set(self._decoder_layers):
                hooks.enter_context(module.register_forward_pre_hook(lambda module, _: called.append(module)))
            self._model(input_ids=_FIRST_PROBE[None].to(self.device), use_cache=False)
        if len(set(called)) < len(called):
            raise self._pretrained.unfit_error("it runs some layers several times, so an id does not name one state")
        skipped = [layer for layer, module in enumerate(self._decoder_layers) if module not in called]
        if set(skipped) & set(anchor_layers):
            raise DFlashError(
                f"{self._pretrained.name} does not run layers {shown(skipped)} on text; give --layers without them"
            )

    def _require_causal(self, reference: Tensor) -> None:
        """Both probes begin with the same token, so a causal model gives them the same first state."""
        start_of_first = reference[0]
        start_of_second = reference[len(_FIRST_PROBE)]
        slack = _FLOAT32_SLACK if self.dtype == torch.float32 else _SAME_KERNELS_SLACK
        if _differ(start_of_first, start_of_second, slack):
            raise self._pretrained.unfit_error("its states depend on later tokens")

    def _require_documents_kept_apart(self, reference: Tensor) -> None:
        """Catch a release of transformers, or a kernel, that mixes a row's documents and would spoil a store unseen."""
        multiple = _GPU_PROBE_LENGTH if self.device.type == "cuda" else 1
        second = slice(len(_FIRST_PROBE), None)
        other_tokens = _FIRST_PROBE - 4
        after_first = self.forward([_FIRST_PROBE, _SECOND_PROBE], multiple).final[second].float()
        after_other = self.forward([other_tokens, _SECOND_PROBE], multiple).final[second].float()
        leaks = _differ(after_first, after_other, _SAME_KERNELS_SLACK)
        if leaks or _differ(after_first, reference[second], _OTHER_KERNELS_SLACK):
            raise DFlashError(
                f"{self._pretrained.name} gives other states in a packed row than alone; repeat with --no-pack"
            )

    def _require_pieces_go_on(self) -> None:
        """A document that is cut in three, with the last piece in the next batch, must get the same states."""
        multiple = _GPU_PROBE_LENGTH if self.device.type == "cuda" else 1
        document = torch.cat([_FIRST_PROBE, _SECOND_PROBE])
        first = Piece(first_row=0, length=4)
        second = Piece(first_row=4, length=2, position=4, parent=first)
        third = Piece(first_row=6, length=2, position=6, parent=second)
        opening = Lineage([first, second], later=[second])
        self.forward([document[:4], document[4:6]], multiple, opening)
        in_pieces = self.forward([document[6:]], multiple, Lineage([third], previous=opening)).final.float()
        whole = self.forward([document], multiple).final[6:].float()
        if _differ(whole, in_pieces, _FLOAT32_SLACK if self.dtype == torch.float32 else _OTHER_KERNELS_SLACK):
            raise DFlashError(f"{self._pretrained.name} gives other states in pieces than whole; repeat with --no-pack")


def _differ(states: Tensor, others: Tensor, slack: float) -> bool:
    return bool((states - others).norm() > slack * states.norm())


def _without_padding(rows: Tensor, documents: Sequence[Tensor]) -> Tensor:
    return torch.cat([row[: len(document)] for row, document in zip(rows, documents, strict=True)])
