"""Times each way to decode at each concurrency, and compares it with decoding without a drafter.

An engine fixes its drafter at its start, and a GPU holds one engine at a time. So every setup starts the engine anew in
each round. Rounds run forwards and backwards in turn, so that a machine's drift falls on all setups alike.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from dflash_shared.errors import DFlashError
from dflash_shared.terminal import note, progress
from dflash_train.evaluation.intervals import contributions, estimate
from dflash_train.evaluation.speed_up import NO_DRAFTER, UNTRAINED, Result, Shape, needed_acceptance
from dflash_train.export.engines import drafting_flags
from dflash_train.serving.engines import Engine, EngineFailure, Request, Timing, serving
from dflash_train.settings import BenchSettings

_WARM_UP_TOKENS = 16
_SPARE_TOKENS = 8  # of context, beyond a request and its draft
_MOST_PREFILL = 0.99  # of the time; noise could make it seem more than all


@dataclass(frozen=True)
class Setup:
    """One way to decode: a method and its number of speculative tokens."""

    method: str  # as in the costs file
    speculative_tokens: int = 0
    shape: Shape | None = None  # of one of our drafters
    path: str = ""  # from which the engine workloads that

    def flags(self, engine: str) -> list[str]:
        method = self.shape.kind if self.shape else self.method
        return drafting_flags(engine, method, self.speculative_tokens, self.path)

    def __str__(self) -> str:
        if self.method == NO_DRAFTER:
            return "without a drafter"
        depth = f" of depth {self.shape.num_draft_layers}" if self.shape and self.method == UNTRAINED else ""
        return f"with {self.method}{depth} at {self.speculative_tokens} speculative tokens"


PLAIN = Setup(NO_DRAFTER)


def measure(
    engine: Engine,
    setups: Sequence[Setup],
    workloads: dict[int, list[Request]],
    settings: BenchSettings,
    max_positions: int,
) -> tuple[list[Result], dict[int, float]]:
    """Return the results, and the share of prefill at each concurrency. `workloads` has each concurrency's requests.

    The first setup is one of ours. It and PLAIN must work, and any other that fails is left out with a warning.
    """
    longest = max(len(prompt) + answer for requests in workloads.values() for prompt, answer in requests)
    tokens = min(longest + max(setup.speculative_tokens for setup in setups) + _SPARE_TOKENS, max_positions)
    timing_flags = engine.spec.timing_flags.format(tokens=tokens, all_tokens=tokens * max(workloads)).split()

    timings: dict[Setup, dict[int, list[Timing]]] = {setup: defaultdict(list) for setup in setups}
    prefill_seconds = dict.fromkeys(workloads, 0.0)

    def time_setup(setup: Setup) -> None:
        command = engine.command(max(workloads), timing_flags + setup.flags(engine.name))
        with serving(engine, command, settings.timeout, str(setup)) as server:
            for concurrency, requests in workloads.items():
                warm_up = [Request(prompt, min(answer, _WARM_UP_TOKENS)) for prompt, answer in requests[:concurrency]]
                server.time(warm_up, concurrency)
                timing = server.time(requests, concurrency)
                if not timing.steps:
                    raise DFlashError("every answer ends at its first token; check that --model is the store's target")
                if setup.shape and not timing.drafts:  # llama.cpp keeps serving without a drafter that it cannot use
                    raise EngineFailure(f"{engine.name} drafted nothing {setup}; check that it fits the target")
                if setup == PLAIN and timing.drafts:
                    raise DFlashError(
                        f"{engine.name} drafts by itself; take that out of --engine-args or its variables"
                    )
                timings[setup][concurrency].append(_by_prompt(timing, requests))
                if setup == PLAIN:
                    first_tokens = [Request(prompt, 1) for prompt, _ in requests]
                    prefill_seconds[concurrency] += sum(server.time(first_tokens, concurrency).seconds)

    if settings.rounds == 1:
        note("warning: with one round, the intervals cannot show a drift in the machine's speed")
    with progress("bench", settings.rounds * len(setups), "timings") as advance:
        for round_number in range(settings.rounds):
            for setup in reversed(setups) if round_number % 2 else setups:
                advance(0, f"round {round_number + 1}, {setup}")
                try:
                    if setup in timings:
                        time_setup(setup)
                except EngineFailure as failure:
                    if setup in (setups[0], PLAIN):
                        raise
                    note(f"warning: a method is left out: {failure}")
                    del timings[setup]
                advance(1)

    results = []
    prefill_share = {}
    for concurrency in workloads:
        plain = timings[PLAIN][concurrency]
        share = min(prefill_seconds[concurrency] / sum(sum(each.seconds) for each in plain), _MOST_PREFILL)
        prefill_share[concurrency] = share
        in_order = sorted(timings, key=lambda setup: setup != PLAIN)
        results += [compared(setup, concurrency, timings[setup][concurrency], plain, share) for setup in in_order]
    return results, prefill_share


def _by_prompt(timing: Timing, requests: list[Request]) -> Timing:
    """Join the answers to a prompt that was sent more than once, since they are not independent samples."""
    copies = defaultdict(list)
    for place, request in enumerate(requests):
        copies[tuple(request.prompt)].append(place)
    return replace(
        timing,
        texts=["".join(timing.texts[place] for place in places) for places in copies.values()],
        tokens=[sum(timing.tokens[place] for place in places) for places in copies.values()],
        seconds=[sum(timing.seconds[place] for place in places) for places in copies.values()],
    )


def compared(setup: Setup, concurrency: int, own: list[Timing], plain: list[Timing], prefill_share: float) -> Result:
    """Both lists have one timing for each round, of the same requests. The interval covers rounds and prompts."""
    speed, plain_speed = (
        contributions(np.array([each.tokens for each in timings]), np.array([each.seconds for each in timings]))
        for timings in (own, plain)
    )
    # A round's speed-up is a ratio of two speeds, and is linearised over the prompts as each of those is.
    by_round, plain_by_round = speed.mean(1, keepdims=True), plain_speed.mean(1, keepdims=True)
    speed_up = estimate(by_round / plain_by_round * (1 + speed / by_round - plain_speed / plain_by_round))

    acceptance_length = sum(each.decoded for each in own) / sum(each.steps for each in own)
    decoding_share = max(1 / speed_up.value - prefill_share, 1 - _MOST_PREFILL)
    cost = acceptance_length * decoding_share / (1 - prefill_share)

    def reachable(wanted: float) -> float | None:
        needed = needed_acceptance(wanted, cost, prefill_share)
        return needed if setup.method == UNTRAINED and needed <= setup.speculative_tokens + 1 else None

    differs = np.array([each.texts for each in own], object) != np.array([each.texts for each in plain], object)
    return Result(
        method=setup.method,
        speculative_tokens=setup.speculative_tokens,
        concurrency=concurrency,
        tokens_per_second=by_round.mean(),
        speed_up=speed_up.value,
        interval=speed_up.ratio_bounds,
        acceptance_length=acceptance_length,
        prompts=differs.shape[1],
        different_outputs=differs.any(0).sum(),
        step_cost=cost,
        shape=setup.shape,
        break_even=reachable(1),
        to_double=reachable(2),
    )
