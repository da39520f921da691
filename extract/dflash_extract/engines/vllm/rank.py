"""One tensor-parallel rank of vLLM, which prefills the batches that it is sent. Rank 0 also copies out their states.

Every rank gets every batch and has a scheduler of its own. They stay in step because scheduling is deterministic.
"""

import inspect
import signal
import threading
import traceback
from itertools import accumulate
from multiprocessing.connection import Connection
from typing import Any

import pydantic
import torch
from torch import Tensor

from dflash_shared.devices import is_out_of_memory
from dflash_shared.errors import DFlashError, reason
from dflash_shared.processes import exit_when_orphaned

LOG_FIX = "set VLLM_LOGGING_LEVEL=INFO to see its log, and repeat the command to resume"
_RELEASE_FIX = "use another release of vLLM, or --engine transformers"
# What vLLM says when the weights leave too little of its share of a GPU.
_NO_ROOM_FOR_CACHE = ("No available memory for the cache", "To serve at least one request", "available Mamba cache")

Prediction = tuple[int, float]  # vLLM's own likeliest token after a document, and its log-probability


def serve(descriptor: int, worker_pid: int) -> None:
    """Start vLLM, reply when it is ready, and then reply to each batch. After a failure, the reply is the error."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is left to the worker
    exit_when_orphaned(worker_pid)
    worker = Connection(descriptor)
    arguments, device_type, threads, open_buffer = worker.recv()
    torch.set_num_threads(threads)
    try:
        import vllm.platforms  # type: ignore[import-not-found]

        if (found := vllm.platforms.current_platform.device_type) != device_type:
            raise DFlashError(
                f"the target is to run on {device_type}, but this vLLM runs on {found or 'no device that is here'}; "
                "choose another --device or another build of vLLM"
            )
        known = {*inspect.signature(vllm.EngineArgs).parameters, *inspect.signature(vllm.LLM).parameters}
        if "swa_bounded_replay" in known:  # by default, it runs some targets' late layers on the last tokens only
            arguments["swa_bounded_replay"] = False
        llm = vllm.LLM(**arguments)

        recorder = None
        if open_buffer:
            [model_runner] = llm.collective_rpc(lambda each: each.model_runner)
            recorder = Recorder(model_runner, open_buffer())
        worker.send([])
        while True:
            worker.send(_prefill(llm, recorder, *worker.recv()))
    except Exception as error:  # vLLM raises kinds of its own
        traceback.print_exc()  # into the log
        worker.send(DFlashError(_explained(error)))
        threading.Event().wait()  # for the worker to stop us, since it takes an exit for a crash


def _prefill(
    llm: Any, recorder: "Recorder | None", prompts: list[dict[str, Any]], lengths: list[int], predict: bool
) -> list[Prediction]:
    from vllm import SamplingParams

    sampling = SamplingParams(max_tokens=1, temperature=0, detokenize=False, logprobs=0 if predict else None)
    requests = llm.enqueue(prompts, sampling, use_tqdm=False)
    if recorder:
        recorder.expect(requests, lengths)
    replies = llm.wait_for_completion(use_tqdm=False)
    if [len(reply.prompt_token_ids) for reply in replies] != lengths:
        raise DFlashError(f"vLLM gives an image other tokens than the target's processor does; {_RELEASE_FIX}")
    answers = [reply.outputs[0] for reply in replies]
    if recorder:
        recorder.finish()
    if not predict:
        return []
    return [(answer.token_ids[0], answer.logprobs[0][answer.token_ids[0]].logprob) for answer in answers]


def _explained(error: Exception) -> str:
    if isinstance(error, DFlashError):
        return str(error)
    if is_out_of_memory(error) or any(words in str(error) for words in _NO_ROOM_FOR_CACHE):
        return (
            "vLLM ran out of memory; raise --gpus-per-worker, lower --batch-tokens or --max-length, "
            "or give it another gpu_memory_utilization in --engine-args"
        )
    if "EAGLE3 interface" in str(error):
        return "vLLM gives no drafter the states of this target; to store them all the same, use --engine transformers"
    cause = reason(error)
    if isinstance(error, pydantic.ValidationError):  # of vLLM's arguments; its first line only counts the faults
        fault = error.errors()[0]
        cause = reason(ValueError(" ".join([*map(str, fault["loc"]), fault["msg"]])))
    return f"vLLM failed with {type(error).__name__} ({cause}); check any --engine-args, {LOG_FIX}"


class Recorder:
    """Fills buffer: [layers + 1, tokens, hidden] with a batch's states, end to end. The LM head's input comes last.

    vLLM's own way out, a KV connector, writes each request to a file and lacks the LM head's input. So this wraps the
    model runner's `execute_model`, and reads what that keeps for sampling. A step holds chunks of several requests, in
    an order of the runner's own, and a long request takes several steps.
    """

    def __init__(self, model_runner: Any, buffer: Tensor) -> None:
        self._model_runner = model_runner
        self._buffer = buffer
        self._execute_model = model_runner.execute_model
        model_runner.execute_model = self._execute_and_record

    def expect(self, requests: list[str], lengths: list[int]) -> None:
        """Begin a batch. `requests` are the ids that vLLM gave to its documents."""
        self._lengths = dict(zip(requests, lengths, strict=True))
        self._starts = dict(zip(requests, accumulate(lengths, initial=0), strict=False))  # in the buffer
        self._recorded = dict.fromkeys(requests, 0)  # how many of each one's tokens have arrived

    def finish(self) -> None:
        """End a batch. It is refused if vLLM has skipped a token, whose place would hold an earlier batch's state."""
        synchronize(self._buffer)
        for request, length in self._lengths.items():
            if self._recorded[request] < length:
                raise DFlashError(f"vLLM gave states for {self._recorded[request]} of {length} tokens; {_RELEASE_FIX}")

    def _execute_and_record(self, step: Any, *arguments: Any, **options: Any) -> Any:
        output = self._execute_model(step, *arguments, **options)
        if step.total_num_scheduled_tokens:
            self._record(step, self._model_runner.execute_model_state)
        return output

    @torch.inference_mode()
    def _record(self, step: Any, state: Any) -> None:
        final = state.hidden_states
        model: Any = getattr(self._model_runner, "model", None)
        if getattr(model, "needs_norm_in_logits", False):  # Kimi Linear leaves its final norm to the LM head
            final = model.model.norm(final, None)
        outputs = [*(state.aux_hidden_states or ()), final]  # each [tokens and padding, hidden]
        slots, _, size = self._buffer.shape
        fitting = [each.shape[1:] == (size,) and len(each) >= step.total_num_scheduled_tokens for each in outputs]
        if len(outputs) != slots or not all(fitting):
            raise DFlashError(f"vLLM does not give each token {slots - 1} states of size {size}; {_RELEASE_FIX}")

        # The second model runner makes a batch for each step, and the first has one that it updates.
        batch = state.input_batch if hasattr(state, "input_batch") else self._model_runner.input_batch
        continued = step.scheduled_cached_reqs
        computed = dict(zip(continued.req_ids, continued.num_computed_tokens, strict=True))
        computed |= {new.req_id: new.num_computed_tokens for new in step.scheduled_new_reqs}

        sources = []
        destinations = []
        start = 0  # of each request's chunk in the outputs
        for request in batch.req_ids:
            first = computed[request]
            scheduled = step.num_scheduled_tokens[request]
            if first <= self._recorded[request]:  # else there is a gap, which `finish` reports
                count = min(scheduled, self._lengths[request] - first)  # without the token that vLLM has sampled
                self._recorded[request] = max(self._recorded[request], first + count)  # preemption starts it again
                sources.append(start + torch.arange(count))
                destinations.append(self._starts[request] + first + torch.arange(count))
            start += scheduled
        if not sources:
            return

        source = torch.cat(sources).to(self._buffer.device, non_blocking=True)
        destination = torch.cat(destinations).to(self._buffer.device, non_blocking=True)
        for layer, states in zip(self._buffer, outputs, strict=True):
            layer.index_copy_(0, destination, states.index_select(0, source).to(layer.dtype))


def synchronize(tensor: Tensor) -> None:
    """Wait for the tensor's GPU. One process's kernels are not ordered with another's."""
    if tensor.is_cuda:
        torch.cuda.synchronize(tensor.device)
