"""Copying the states out of vLLM's model runner after each of its steps.

A step's rows are pieces of several requests, in an order of the runner's own, and a long request takes several steps.
vLLM's own way out, a KV connector, writes each request to a file and lacks the head's input. So this reads what the
runner keeps between the forward pass and sampling. `checks` tests that against transformers at every start.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dflash_extract.target.vllm_engine.buffer import finish_queued_work
from dflash_shared.errors import DFlashError

_CURE = "use another release of vLLM, or --engine transformers"


@dataclass
class _Place:
    """Where one request's states go in the buffer."""

    first_row: int
    length: int
    recorded: int = 0  # how many of its tokens have arrived


@dataclass(frozen=True)
class _Piece:
    """The tokens of one request that a step has computed."""

    request: str
    first_row: int  # in the step's outputs
    first_token: int  # in the request
    length: int


class Recorder:
    """Fills buffer: [layers + 1, rows, width] with the documents' states, end to end. The head's input comes last."""

    def __init__(self, runner: Any, buffer: Tensor) -> None:
        self._runner = runner
        self._buffer = buffer
        self._places: dict[str, _Place] = {}
        self._execute_model = runner.execute_model
        runner.execute_model = self._execute_and_record

    def expect(self, requests: list[str], lengths: list[int]) -> None:
        """Begin a batch. `requests` are the ids that vLLM gave to its documents."""
        self._places = {}
        first_row = 0
        for request, length in zip(requests, lengths, strict=True):
            self._places[request] = _Place(first_row, length)
            first_row += length

    def finish(self) -> None:
        """End a batch. It is refused if vLLM has skipped a token, whose row would hold an earlier batch's state."""
        finish_queued_work(self._buffer)
        for place in self._places.values():
            if place.recorded < place.length:
                raise DFlashError(f"vLLM gave states for {place.recorded} of {place.length} tokens; {_CURE}")

    def _execute_and_record(self, step: Any, *arguments: Any, **options: Any) -> Any:
        output = self._execute_model(step, *arguments, **options)
        if step.total_num_scheduled_tokens:
            self._record(step, self._runner.execute_model_state)
        return output

    @torch.inference_mode()
    def _record(self, step: Any, state: Any) -> None:
        outputs = [*(state.aux_hidden_states or ()), self._head_input(state)]  # each [rows and padding, width]
        self._require_shapes(outputs, step.total_num_scheduled_tokens)
        # The second model runner makes a batch for each step, and the first has one that it updates.
        batch = state.input_batch if hasattr(state, "input_batch") else self._runner.input_batch

        sources = []
        destinations = []
        for piece in _pieces(step, batch.req_ids):
            place = self._places[piece.request]
            if piece.first_token > place.recorded:
                continue  # a gap, which `finish` reports
            count = min(piece.length, place.length - piece.first_token)  # without the token that vLLM has sampled
            place.recorded = max(place.recorded, piece.first_token + count)  # a preempted request starts again
            sources.append(piece.first_row + torch.arange(count))
            destinations.append(place.first_row + piece.first_token + torch.arange(count))
        if not sources:
            return

        source_rows = torch.cat(sources).to(self._buffer.device, non_blocking=True)
        destination_rows = torch.cat(destinations).to(self._buffer.device, non_blocking=True)
        for plane, states in zip(self._buffer, outputs, strict=True):
            plane.index_copy_(0, destination_rows, states.index_select(0, source_rows).to(plane.dtype))

    def _head_input(self, state: Any) -> Tensor:
        model: Any = getattr(self._runner, "model", None)
        if getattr(model, "needs_norm_in_logits", False):  # Kimi Linear leaves its final norm to the head
            return model.model.norm(state.hidden_states, None)
        return state.hidden_states

    def _require_shapes(self, outputs: list[Tensor], tokens: int) -> None:
        planes, _, width = self._buffer.shape
        if len(outputs) != planes:
            raise DFlashError(f"vLLM gave {len(outputs) - 1} layers' states when asked for {planes - 1}; {_CURE}")
        if any(states.shape[1:] != (width,) or len(states) < tokens for states in outputs):
            raise DFlashError(f"vLLM does not give this target one state of width {width} for each token; {_CURE}")


def _pieces(step: Any, requests: list[str]) -> Iterator[_Piece]:
    """Cut a step's rows up. `requests` are in the order of the rows."""
    continued = step.scheduled_cached_reqs
    first_tokens = dict(zip(continued.req_ids, continued.num_computed_tokens, strict=True))
    first_tokens |= {new.req_id: new.num_computed_tokens for new in step.scheduled_new_reqs}
    first_row = 0
    for request in requests:
        length = step.num_scheduled_tokens[request]
        yield _Piece(request, first_row, first_tokens[request], length)
        first_row += length
