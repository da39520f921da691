"""Running the target through vLLM. The teacher and the codec then run in the worker, on the first GPU."""

import gc
from collections.abc import Sequence

import torch
from torch import Tensor

from dflash_extract.checkpoint.pretrained import PretrainedTarget
from dflash_extract.engines.batching import default_batch_tokens
from dflash_extract.engines.prefix_cache import PrefixCache
from dflash_extract.engines.runner import AS_PUBLISHED, EngineOptions, States, engine_record, require_finite
from dflash_extract.engines.vllm import arguments, checks
from dflash_extract.engines.vllm.engine import Engine, SharedBuffer
from dflash_extract.engines.vllm.rank import synchronize
from dflash_shared.devices import pick_device
from dflash_shared.terminal import note

# What vLLM must leave free on the first GPU: the teacher's logits and the ranks' own contexts, and for the codec
# some copies of a batch's states.
_RESERVED_BYTES = 6 << 30
_RESERVED_BATCHES = 6
_MAX_MEMORY_UTILIZATION = 0.9


class VllmRunner:
    """A `Runner` that is tensor-parallel over its devices. Building one starts vLLM and checks it."""

    is_packed = True
    has_prefix_cache = False
    rope_switch: int | None = None

    def __init__(
        self, pretrained: PretrainedTarget, layers: list[int], device_names: Sequence[str], options: EngineOptions
    ) -> None:
        pretrained.require_served()
        arguments.require_reduced_states(pretrained, len(device_names))
        self.kernels = engine_record("vllm", arguments.vllm_version(), pretrained)
        if pretrained.quant_method:
            self.kernels[pretrained.quant_method] = AS_PUBLISHED
        self.remarks: list[str] = []

        self.device = pick_device(device_names[0])
        devices = [self.device, *map(torch.device, device_names[1:])]  # this process stays off the other GPUs
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        self.is_compiled = self.device.type == "cuda" if options.compile is None else options.compile

        probe = checks.probe_document(pretrained.vocab_size, options.max_length)
        first_layer = checks.run_first_layer(pretrained, self.device, probe)
        self.dtype = first_layer.dtype
        self.embedding = first_layer.embedding
        self.head = first_layer.lm_head

        recorded = sorted({0, *layers})  # layer 0 is the one that can be checked
        self._anchor_indices = [recorded.index(layer) for layer in layers]
        batch_tokens = options.batch_tokens or default_batch_tokens(self.device.type)
        self.max_batch_tokens: int | None = batch_tokens
        capacity = max(batch_tokens, options.max_length, len(probe) ** 2)  # a longer document is a batch of its own
        hidden_size = self.embedding.weight.shape[1]
        self._buffer = SharedBuffer((len(recorded) + 1, capacity, hidden_size), self.dtype, self.device)

        named = arguments.llm_arguments(
            pretrained, recorded, self.dtype, len(devices), batch_tokens, options.max_length
        )
        named["enforce_eager"] = options.compile is False
        if self.device.type == "cuda":
            named["gpu_memory_utilization"] = self._memory_utilization(batch_tokens)
        note(f"starting vLLM {self.kernels['engine_version']} on {', '.join(device_names)}")
        self._engine = Engine(named | arguments.checked_engine_args(options.engine_args), devices, self._buffer)
        self._check(probe, first_layer.states, is_quantised=bool(pretrained.quantisation))

    @torch.inference_mode()
    def forward(self, documents: Sequence[Tensor], multiple: int = 1, cache: PrefixCache | None = None) -> States:
        assert cache is None
        outputs, _ = self._engine.prefill(documents, predict=False)
        hidden = torch.stack([outputs[index] for index in self._anchor_indices], dim=1)
        states = States(hidden, outputs[-1].clone())
        synchronize(outputs)  # the copies must be made before vLLM writes the next batch
        return states

    @torch.inference_mode()
    def _check(self, probe: Tensor, expected: Tensor, *, is_quantised: bool) -> None:
        """Run every prefix of the probe in one batch, so that states that went to the wrong document show too."""
        lengths = torch.arange(1, len(probe) + 1)
        outputs, predictions = self._engine.prefill([probe[:length] for length in lengths], predict=True)
        require_finite(outputs.isfinite(), "a few tokens")
        last_tokens = (lengths.cumsum(0) - 1).to(self.device)
        checks.require_same_layer(outputs[0, last_tokens], expected, is_quantised=is_quantised)
        checks.require_same_predictions(self.head, outputs[-1, last_tokens], predictions)

    def _memory_utilization(self, batch_tokens: int) -> float:
        gc.collect()
        torch.cuda.empty_cache()  # of the first layer's weights
        free, total = torch.cuda.mem_get_info(self.device)
        for_vllm = free - _RESERVED_BYTES - _RESERVED_BATCHES * self._buffer.tensor[:, :batch_tokens].nbytes
        # On a small GPU the reserve would leave nothing. The worker makes do with smaller batches there.
        return min(_MAX_MEMORY_UTILIZATION, max(for_vllm, free / 2) / total)
