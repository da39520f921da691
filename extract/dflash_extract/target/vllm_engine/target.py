"""The target in vLLM: documents in, states out. The teacher and the codec then run in the worker, on the first GPU."""

import gc
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dflash_extract.target.batching import default_batch_tokens
from dflash_extract.target.lineage import Lineage
from dflash_extract.target.pretrained import PretrainedTarget
from dflash_extract.target.runner import AS_PUBLISHED, engine_record
from dflash_extract.target.states import States, require_finite
from dflash_extract.target.vllm_engine import checks
from dflash_extract.target.vllm_engine.arguments import (
    EngineOptions,
    llm_arguments,
    require_whole_states,
    users_arguments,
    vllm_version,
)
from dflash_extract.target.vllm_engine.buffer import SharedBuffer, finish_queued_work
from dflash_extract.target.vllm_engine.engine import Engine
from dflash_extract.target.vllm_engine.first_layer import run_first_layer
from dflash_extract.target.vllm_engine.rank import Order, Prediction
from dflash_shared.devices import pick_device
from dflash_shared.terminal import note

# What vLLM must leave free on the first GPU: the teacher's logits and the ranks' own contexts, and for the codec
# some copies of a batch's states.
_RESERVED_BYTES = 6 << 30
_RESERVED_BATCHES = 6
_MOST_MEMORY_SHARE = 0.9


class VllmTarget:
    """A `Runner` that is tensor-parallel over its devices. Building one starts the engine and checks it."""

    is_packed = True
    takes_pieces = False
    rope_switch: int | None = None

    def __init__(
        self, pretrained: PretrainedTarget, layers: list[int], device_names: Sequence[str], options: EngineOptions
    ) -> None:
        pretrained.require_served()
        require_whole_states(pretrained, len(device_names))
        self.kernels = engine_record("vllm", vllm_version(), pretrained)
        if pretrained.quant_method:
            self.kernels[pretrained.quant_method] = AS_PUBLISHED
        self.remarks: list[str] = []

        self.device = pick_device(device_names[0])
        devices = [self.device, *map(torch.device, device_names[1:])]  # this process stays off the other GPUs
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        self.is_compiled = self.device.type == "cuda" if options.compile is None else options.compile

        probe = checks.probe_document(pretrained.vocab_size, options.max_length)
        first_layer = run_first_layer(pretrained, self.device, probe)
        self.dtype = first_layer.dtype
        self.embedding = first_layer.embedding
        self.head = first_layer.head

        recorded_layers = sorted({0, *layers})  # layer 0 is the one that can be checked
        self._anchor_planes = [recorded_layers.index(layer) for layer in layers]
        batch_tokens = options.batch_tokens or default_batch_tokens(self.device.type)
        rows = max(batch_tokens, options.max_length, len(probe) ** 2)  # a longer document is a batch of its own
        self.most_batch_tokens: int | None = batch_tokens
        width = self.embedding.weight.shape[1]
        self._buffer = SharedBuffer((len(recorded_layers) + 1, rows, width), self.dtype, self.device)

        arguments = llm_arguments(
            pretrained, recorded_layers, self.dtype, len(devices), batch_tokens, options.max_length
        )
        arguments |= self._default_arguments(options, batch_tokens) | users_arguments(options.engine_args)
        note(f"starting vLLM {self.kernels['engine_version']} on {', '.join(device_names)}")
        self._engine = Engine(arguments, devices, self._buffer.handle)
        self._check(probe, first_layer.states, is_quantised=bool(pretrained.quantisation))

    @torch.inference_mode()
    def forward(self, documents: Sequence[Tensor], multiple: int = 1, lineage: Lineage | None = None) -> States:
        """See `Runner`. vLLM pads for itself."""
        assert lineage is None
        planes, _ = self._prefill(documents, predict=False)
        hidden = torch.stack([planes[plane] for plane in self._anchor_planes], dim=1)
        states = States(hidden, planes[-1].clone())
        finish_queued_work(planes)  # the copies must be made before the engine writes the next batch
        return states

    def _prefill(self, documents: Sequence[Tensor], *, predict: bool) -> tuple[Tensor, list[Prediction]]:
        """Return the buffer's rows `[layers + 1, tokens, width]`, which hold until the next call."""
        predictions = self._engine.prefill(Order([tokens.tolist() for tokens in documents], predict))
        return self._buffer.tensor[:, : sum(map(len, documents))], predictions

    @torch.inference_mode()
    def _check(self, probe: Tensor, expected: Tensor, *, is_quantised: bool) -> None:
        """Run every prefix of the probe in one batch, so that rows that went to the wrong document show too."""
        lengths = torch.arange(1, len(probe) + 1)
        planes, predictions = self._prefill([probe[:length] for length in lengths], predict=True)
        require_finite(planes.isfinite(), "a few tokens")
        last_rows = (lengths.cumsum(0) - 1).to(self.device)
        checks.require_same_layer(planes[0, last_rows], expected, is_quantised=is_quantised)
        checks.require_same_predictions(self.head, planes[-1, last_rows], predictions)

    def _default_arguments(self, options: EngineOptions, batch_tokens: int) -> dict[str, Any]:
        """The arguments that `--engine-args` may replace."""
        defaults: dict[str, Any] = {"enforce_eager": options.compile is False}
        if self.device.type == "cuda":
            gc.collect()
            torch.cuda.empty_cache()  # of the first layer's weights
            free, total = torch.cuda.mem_get_info(self.device)
            batch_bytes = self._buffer.tensor[:, :batch_tokens].nbytes
            for_engine = free - _RESERVED_BYTES - _RESERVED_BATCHES * batch_bytes
            # On a small GPU the reserve would leave nothing. The worker makes do with smaller batches there.
            defaults["gpu_memory_utilization"] = min(_MOST_MEMORY_SHARE, max(for_engine, free / 2) / total)
        return defaults
