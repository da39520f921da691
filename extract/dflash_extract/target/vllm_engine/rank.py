"""What each of the engine's processes runs: one tensor-parallel rank of vLLM, which prefills the batches it is sent.

Every rank gets every batch and has a scheduler of its own. They stay in step because scheduling is deterministic.
"""

import dataclasses
import difflib
import inspect
import traceback
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import pydantic
from torch import Tensor

from dflash_extract.target.vllm_engine.buffer import BufferHandle
from dflash_extract.target.vllm_engine.recorder import Recorder
from dflash_shared.devices import is_out_of_memory
from dflash_shared.errors import DFlashError, reason

MEMORY_CURE = "raise --gpus-per-worker, or lower --batch-tokens or the gpu_memory_utilization of --engine-args"
# What vLLM says when the weights leave too little of its share of a GPU.
_NO_ROOM_FOR_CACHE = ("No available memory for the cache", "To serve at least one request", "available Mamba cache")
_NO_STATES = "EAGLE3 interface"
LOG_CURE = "set VLLM_LOGGING_LEVEL=INFO to see its log, and repeat the command to go on"


class Order(NamedTuple):
    """One batch, from the worker to every rank."""

    documents: list[list[int]]
    predict: bool  # whether to reply with each document's `Prediction`


class Prediction(NamedTuple):
    """vLLM's own likeliest token after a document."""

    token: int
    logprob: float


def serve(descriptor: int, arguments: dict[str, Any], device_type: str, handle: BufferHandle | None) -> None:
    """Start vLLM, reply when it is ready, and then reply to each order. Only the first rank has a `handle`."""
    worker = Connection(descriptor)
    try:
        rank = _Rank(arguments, device_type, handle.open() if handle else None)
        worker.send([])
        while True:
            worker.send(rank.prefill(worker.recv()))
    except DFlashError:
        raise
    except Exception as error:  # vLLM raises kinds of its own
        traceback.print_exc()  # into the log
        raise DFlashError(_explained(error)) from None


def _explained(error: Exception) -> str:
    if is_out_of_memory(error):
        return f"vLLM ran out of memory; {MEMORY_CURE}"
    if any(words in str(error) for words in _NO_ROOM_FOR_CACHE):
        return "vLLM ran out of memory for its cache; raise --gpus-per-worker, or lower --batch-tokens or --max-length"
    if _NO_STATES in str(error):
        return "vLLM gives no drafter the states of this target; to store them all the same, use --engine transformers"
    return f"vLLM failed with {type(error).__name__} ({_cause(error)}); {LOG_CURE}"


class _Rank:
    def __init__(self, arguments: dict[str, Any], device_type: str, buffer: Tensor | None) -> None:
        import vllm  # type: ignore[import-not-found]

        _require_built_for(device_type)
        known = {field.name for field in dataclasses.fields(vllm.EngineArgs)}
        _require_known(arguments, known | set(inspect.signature(vllm.LLM).parameters))
        if "swa_bounded_replay" in known:  # by default, it runs some targets' late layers on the last tokens only
            arguments = arguments | {"swa_bounded_replay": False}

        self._llm = vllm.LLM(**arguments)
        self._sampling_params = vllm.SamplingParams
        self._recorder = None
        if buffer is not None:
            [runner] = self._llm.collective_rpc(lambda worker: worker.model_runner)
            self._recorder = Recorder(runner, buffer)

    def prefill(self, order: Order) -> list[Prediction]:
        logprobs = 0 if order.predict else None
        sampling = self._sampling_params(max_tokens=1, temperature=0, detokenize=False, logprobs=logprobs)
        prompts = [{"prompt_token_ids": tokens} for tokens in order.documents]
        requests = self._llm.enqueue(prompts, sampling, use_tqdm=False)
        if self._recorder:
            self._recorder.expect(requests, [len(tokens) for tokens in order.documents])
        replies = self._llm.wait_for_completion(use_tqdm=False)
        if self._recorder:
            self._recorder.finish()
        return [_prediction(reply.outputs[0]) for reply in replies] if order.predict else []


def _prediction(answer: Any) -> Prediction:
    token = answer.token_ids[0]
    return Prediction(token, answer.logprobs[0][token].logprob)


def _require_built_for(device_type: str) -> None:
    from vllm.platforms import current_platform  # type: ignore[import-not-found]

    found = current_platform.device_type
    if found != device_type:
        raise DFlashError(
            f"the target is to run on {device_type}, but this vLLM runs on {found or 'no device that is here'}; "
            "choose another --device or another build of vLLM"
        )


def _require_known(arguments: dict[str, Any], known: set[str]) -> None:
    for name in sorted(set(arguments) - known):
        similar = difflib.get_close_matches(name, known, n=1)
        cure = f"did you mean {similar[0]}?" if similar else "give arguments of vllm.LLM"
        raise DFlashError(f"--engine-args has {name}, which this vLLM does not know; {cure}")


def _cause(error: Exception) -> str:
    """vLLM checks its arguments with pydantic, whose first line only counts the faults."""
    if isinstance(error, pydantic.ValidationError):
        fault = error.errors()[0]
        return reason(ValueError(" ".join([*map(str, fault["loc"]), fault["msg"]])))
    return reason(error)
